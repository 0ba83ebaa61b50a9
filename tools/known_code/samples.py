"""Constructor calls for the sample layers that are scripted to make the table of known code."""

import collections
import itertools

from torch import nn

from torchshim.migrate.decompile.stock.constructors import CONTAINERS, parameters, spatial_rank

ROWS = 3
"""The number of samples for each form of a class's code.

Across them, no two settings have the same sequence of values.
"""

# They are abstract, or cannot be scripted.
SKIPPED = (
    *CONTAINERS,
    *("Module", "Container", "DataParallel", "RNNBase", "RNNCellBase", "NLLLoss2d"),
    *("AdaptiveLogSoftmaxWithLoss", "CrossMapLRN2d", "LinearCrossEntropyLoss", "SyncBatchNorm"),
)
FLAGS = [row for row in itertools.product((True, False), repeat=ROWS) if len(set(row)) == 2]
EITHER = (False, True)
ABSENT = object()
# One number may stand for all dimensions.
NUMBERS = {
    "kernel_size": (3, 4, 5),
    "stride": (4, 2, 3),
    "dilation": (2, 3, 1),
    "padding": (1, 0, 2),
    "output_size": (7, 8, 9),
}


def call(name, **arguments):
    return {"name": name, "arguments": {k: v for k, v in arguments.items() if v is not ABSENT}}


def values(name):
    """Each setting's value in each row."""
    rank = spatial_rank(name) or 2
    flags = itertools.cycle(FLAGS)

    def per_dimension(*numbers, length=rank):
        return [[number + index for index in range(length)] for number in numbers]

    known = {
        **dict.fromkeys(("in_channels", "num_channels", "embed_dim", "d_model"), (12, 24, 36)),
        **dict.fromkeys(("in_features", "in1_features", "input_size"), (11, 13, 17)),
        **dict.fromkeys(("out_features", "hidden_size", "embedding_dim"), (19, 14, 15)),
        **dict.fromkeys(("num_features", "num_parameters", "num_embeddings"), (21, 22, 23)),
        **dict.fromkeys(("groups", "num_groups", "num_heads", "nhead"), (2, 3, 6)),
        **dict.fromkeys(("upscale_factor", "downscale_factor", "size"), (3, 4, 5)),
        **dict.fromkeys(("in2_features", "dim_feedforward", "divisor_override"), (7, 5, 9)),
        **dict.fromkeys(("num_layers", "num_encoder_layers"), (3, 1, 2)),
        **dict.fromkeys(("dim", "start_dim", "padding_idx", "blank", "ignore_index"), (1, 2, 3)),
        **dict.fromkeys(("eps", "layer_norm_eps"), (0.001, 0.002, 0.003)),
        "num_decoder_layers": (1, 2, 1),
        "end_dim": (4, 5, 6),
        "out_channels": (6, 18, 30),
        "kernel_size": per_dimension(3, 4, 5),
        "stride": per_dimension(4, 2, 3),
        "dilation": per_dimension(2, 3, 1),
        "padding": per_dimension(1, 0, 2, length=rank * (1 + ("Pad" in name))),
        "output_padding": per_dimension(0, 1, 1),
        "output_size": per_dimension(7, 8, 9),
        "normalized_shape": ([5], [3, 4], [2, 3, 6]),
        "unflattened_size": ([5], [3, 4], [2, 3, 6]),
        "reduction": ("mean", "sum", "none"),
        "approximate": ("none", "tanh", "none"),
        "mode": ("sum", "mean", "max"),
        "norm_type": (2.0, 3.0, 1.0),
        "threshold": (0.5, 1.5, 2.5),
        "value": (3.5, 4.5, 5.5),
        "min_val": (-0.5, -1.5, -2.5),
        "activation": (ABSENT, "gelu", ABSENT),
        "p": (1, 2, 1) if name == "MultiMarginLoss" else (0.15, 0.25, 0.35),
    }
    if name.startswith("Transformer"):
        known["bias"] = (ABSENT,) * ROWS  # no release can script these without it
    found = {}
    for index, (key, default) in enumerate(parameters(name).items()):
        if key in known:
            found[key] = known[key]
        elif isinstance(default, bool) and key != "_freeze":
            found[key] = next(flags)
        elif isinstance(default, float):
            found[key] = [(1 + row + ROWS * index) / 64 for row in range(ROWS)]
    return found


def forms(name):
    """Lists of alternatives, each of which makes the compiler write other code.

    An alternative gives some settings one value, or a tuple with a value for each row.
    """
    declared, rank = parameters(name), spatial_rank(name)

    def choice(key, *options):
        return [{key: option} for option in options] if key in declared else [{}]

    for key in ("return_indices", "batch_first", "norm_first", "include_last_offset"):
        yield choice(key, *EITHER)
    yield choice("nonlinearity", "tanh", "relu")
    if name.startswith("Conv") and "Transpose" not in name:
        yield choice("padding_mode", "zeros", ("reflect", "replicate", "circular"))
        yield [{}, {"padding": ("same", "valid", "same"), "stride": ABSENT}]
    if name.startswith(("BatchNorm", "InstanceNorm")):
        yield choice("track_running_stats", *EITHER)
        yield [{}, {"momentum": None}]
    if name.startswith("InstanceNorm"):
        yield choice("affine", *EITHER)
    if name == "MultiheadAttention":
        yield choice("bias", *EITHER)
        yield choice("add_bias_kv", *EITHER)
        yield [{}, {"kdim": (5, 7, 8), "vdim": (9, 10, 11)}]
    if name in ("LSTM", "GRU", "RNN"):
        yield choice("bidirectional", *EITHER)
        yield choice("proj_size", ABSENT, (4, 7, 8))
    if "Pool" in name or "Unpool" in name or name in ("Fold", "Unfold"):
        yield [{}, {key: numbers for key, numbers in NUMBERS.items() if key in declared}]
    if name.startswith("LPPool"):
        yield [{}, {"stride": None}]
    if name.startswith("Fractional"):
        ratios = tuple([ratio] * rank for ratio in (0.25, 0.5, 0.75))
        yield [{}, {"output_size": ABSENT, "output_ratio": ratios}]
    if name.startswith("Upsampl"):
        sizes = choice("size", (3, 4, 5), ([3, 4], [5, 6], [7, 8]))
        factors = choice("scale_factor", (1.5, 2.0, 3.0), ([1.5, 2.0], [2.0, 3.0], [3.0, 4.0]))
        yield sizes + [each | {"size": ABSENT} for each in factors]
    if name == "Upsample":
        modes = {"mode": ("nearest", "bilinear", "bicubic")}
        yield [modes | {"align_corners": (None, True, False)}]
        yield choice("recompute_scale_factor", (True, None, False))
    if name in ("TransformerEncoderLayer", "TransformerDecoderLayer"):
        yield choice("activation", ABSENT, "gelu", (call("ReLU"), call("GELU"), call("Tanh")))
    if name in ("TransformerEncoder", "TransformerDecoder"):
        norms = call("LayerNorm", normalized_shape=12), call("Tanh"), call("Identity")
        yield choice("norm", ABSENT, norms)
        inner = f"{name}Layer"
        flags = ([{key: each} for each in EITHER] for key in ("batch_first", "norm_first"))
        layers = (tuple(rows(inner, form)) for form in product(*flags))
        yield choice("encoder_layer" if "Encoder" in name else "decoder_layer", *layers)
    if name == "Transformer":
        encoders, decoders = (calls(name + part)[:ROWS] for part in ("Encoder", "Decoder"))
        yield [{}, {"custom_encoder": tuple(encoders), "custom_decoder": tuple(decoders)}]


def product(*choices):
    return [collections.ChainMap(*reversed(parts)) for parts in itertools.product(*choices)]


def rows(name, form):
    spread = {
        key: each if isinstance(each, tuple) else (each,) * ROWS for key, each in form.items()
    }
    settings = values(name) | spread
    return [call(name, **{key: each[row] for key, each in settings.items()}) for row in range(ROWS)]


def calls(name):
    return [each for form in product(*forms(name)) for each in rows(name, form)]


def all_calls():
    """The constructor calls for each class of `torch.nn`, by the class's name."""
    classes = {name: cls for name, cls in vars(nn).items() if isinstance(cls, type)}
    layers = (name for name, cls in classes.items() if issubclass(cls, nn.Module))
    return {n: calls(n) for n in sorted(layers) if n not in SKIPPED and not n.startswith("Lazy")}
