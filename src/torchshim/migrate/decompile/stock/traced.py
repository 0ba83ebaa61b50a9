"""Reads a layer's settings from the one operator that its trace runs."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchshim.migrate.decompile.ir import Instance
from torchshim.migrate.decompile.stock.calls import StockCall
from torchshim.migrate.decompile.stock.constructors import (
    Settings,
    own_tensors,
    parameters,
    settings_from_state,
    spatial_rank,
)
from torchshim.migrate.decompile.stock.terms import (
    Argument,
    Expression,
    Mismatch,
    Own,
    Term,
    is_literal,
    operands,
    require,
)

_ACTIVATIONS = (
    "CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh Mish PReLU ReLU RReLU SELU SiLU "
    "Sigmoid Softmax Softplus Softshrink Tanh Threshold Dropout Embedding Flatten Unflatten Linear"
)
# By the class's name without its "2d". In an operator's name, {} stands for that number.
_OPERATORS = {
    **{name: name.lower() for name in _ACTIVATIONS.split()},
    "AdaptiveAvgPool": "adaptive_avg_pool{}d",
    "AdaptiveMaxPool": "adaptive_max_pool{}d",
    "AlphaDropout": "alpha_dropout",
    "AvgPool": "avg_pool{}d",
    "BatchNorm": "batch_norm",
    "Bilinear": "bilinear",
    "ChannelShuffle": "channel_shuffle",
    "CircularPad": "pad",
    "ConstantPad": "pad|constant_pad_nd",
    "Conv": "_convolution|_convolution_mode|convolution|conv{}d",
    "ConvTranspose": "_convolution|convolution|conv_transpose{}d",
    "CosineSimilarity": "cosine_similarity",
    "FeatureAlphaDropout": "feature_alpha_dropout",
    "Fold": "col2im",
    "GroupNorm": "group_norm",
    "InstanceNorm": "instance_norm",
    "LayerNorm": "layer_norm",
    "LeakyReLU": "leaky_relu",
    "LogSigmoid": "log_sigmoid",
    "LogSoftmax": "log_softmax",
    "MaxPool": "max_pool{0}d|max_pool{0}d_with_indices",
    "PairwiseDistance": "pairwise_distance",
    "PixelShuffle": "pixel_shuffle",
    "PixelUnshuffle": "pixel_unshuffle",
    "RMSNorm": "rms_norm",
    "ReLU6": "hardtanh",
    "ReflectionPad": "pad|reflection_pad{}d",
    "ReplicationPad": "pad|replication_pad{}d",
    "Softmax2d": "softmax",
    "SyncBatchNorm": "batch_norm",
    "Unfold": "im2col",
    "Upsample": r"upsample_(nearest|linear|bilinear|bicubic|trilinear)\dd",
    "UpsamplingBilinear": "upsample_bilinear2d",
    "UpsamplingNearest": "upsample_nearest2d",
    "ZeroPad": "pad|constant_pad_nd",
    **dict.fromkeys(("Dropout1d", "Dropout2d", "Dropout3d"), "feature_dropout"),
    "BCELoss": "binary_cross_entropy",
    "BCEWithLogitsLoss": "binary_cross_entropy_with_logits",
    "CosineEmbeddingLoss": "cosine_embedding_loss",
    "CrossEntropyLoss": "cross_entropy_loss",
    "HingeEmbeddingLoss": "hinge_embedding_loss",
    "HuberLoss": "huber_loss",
    "KLDivLoss": "kl_div",
    "L1Loss": "l1_loss",
    "MSELoss": "mse_loss",
    "MultiMarginLoss": "multi_margin_loss",
    "NLLLoss": "nll_loss_nd",
    "PoissonNLLLoss": "poisson_nll_loss",
    "SmoothL1Loss": "smooth_l1_loss",
    "SoftMarginLoss": "soft_margin_loss",
    "TripletMarginLoss": "triplet_margin_loss",
}
_BROADCASTING = ("HuberLoss", "L1Loss", "MSELoss", "SmoothL1Loss")
_REDUCTIONS = {0: "none", 1: "mean", 2: "sum"}
_SETTING_NAMES = {"pad": "padding", "sizes": "unflattened_size"}
_TENSORS = ("weight", "bias", "running_mean", "running_var")
# They record torch.backends, and choose a kernel.
_BACKEND_FLAGS = {"benchmark", "deterministic", "cudnn_enabled", "cudnn_enable", "allow_tf32"}
_PAD_MODES = {
    "CircularPad": "circular",
    "ReflectionPad": "reflect",
    "ReplicationPad": "replicate",
    "ConstantPad": "constant",
    "ZeroPad": "constant",
}


class Match(NamedTuple):
    """A recognised trace. `training` is the mode that it fixed, or None if that has no effect."""

    settings: Settings
    call: StockCall
    training: bool | None = None
    guess: str = ""


class _Reading:
    """An operator's arguments, each of which must be explained by the layer."""

    def __init__(self, name: str, instance: Instance, term: Term, effects: list[Term]) -> None:
        self.instance, self.term, self.effects = instance, term, effects
        self.family, self.rank = _family(name)
        self.left = dict(term.arguments)
        self.inputs = [self.left.pop(key) for key in _input_names(name, term)]
        self.guess = ""
        self.settings = settings_from_state(name, instance)
        self.training: bool | None = self.left.pop("train", self.left.pop("training", None))

    def expect(self, **values: Any) -> None:
        """The operator has each of these values, if it has such an argument."""
        require(all(self.left.pop(key, value) == value for key, value in values.items()))


def _input_names(name: str, term: Term) -> list[str]:
    """The operator's arguments that `forward` requires too."""
    declared = inspect.signature(getattr(nn, name).forward).parameters.values()
    count = sum(each.default is each.empty for each in declared) - 1
    return ["indices"] if term.name == "embedding" else list(term.arguments)[:count]


def _family(name: str) -> tuple[str, int]:
    rank = spatial_rank(name)
    return name[:-2] if rank else name, rank


def _convolution(reading: _Reading) -> None:
    is_transposed, weight = reading.family == "ConvTranspose", reading.instance.fields.get("weight")
    if not isinstance(weight, Tensor) or weight.dim() != reading.rank + 2:
        raise Mismatch
    reading.expect(transposed=is_transposed)
    if not is_transposed:
        reading.expect(output_padding=[0] * reading.rank)
    groups = reading.left["groups"]
    require(isinstance(groups, int))
    sides = ("in_channels", "out_channels") if is_transposed else ("out_channels", "in_channels")
    reading.settings.update(zip(sides, (weight.shape[0], weight.shape[1] * groups), strict=True))
    reading.settings["kernel_size"] = tuple(weight.shape[2:])
    padded = reading.inputs[0]
    if isinstance(padded, Term) and not is_transposed:
        old_modes = {
            f"reflection_pad{reading.rank}d": "reflect",
            f"replication_pad{reading.rank}d": "replicate",
        }
        mode = padded.arguments["mode"] if padded.name == "pad" else old_modes.get(padded.name)
        require(mode in ("reflect", "replicate", "circular"))
        reading.inputs[0], amounts = padded.operands[:2]
        require(is_literal(amounts) and len(amounts) == 2 * reading.rank)
        require(amounts[::2] == amounts[1::2])
        reading.expect(padding=[0] * reading.rank)
        reading.settings.update(padding=amounts[::-2], padding_mode=mode)


def _batch_norm(reading: _Reading) -> None:
    """With `momentum=None`, the layer passes 0 in evaluation and 1 / batch count in training."""
    momentum, counter = reading.left["momentum"], reading.instance.fields.get("num_batches_tracked")
    if not reading.settings["track_running_stats"]:
        require(reading.training)
        reading.training = None
    elif reading.training:
        require(reading.effects and reading.effects[0].in_place and isinstance(counter, Tensor))
        require(operands(reading.effects.pop(0), "add") == [Own("num_batches_tracked"), 1, 1])
        if _is_reciprocal_of_recent(momentum, counter):
            reading.guess = "momentum may have been None"
    if momentum == 0 and not reading.training:
        reading.left["momentum"] = None
        reading.guess = "momentum was None or 0.0"


def _is_reciprocal_of_recent(momentum: Any, counter: Any) -> bool:
    """Whether the momentum is 1 / a recent batch count. A trace's check adds up to three."""
    last = 0 if counter.is_meta or counter.numel() != 1 else int(counter)
    return any(momentum == 1 / count for count in range(max(1, last - 3), last + 1))


def _instance_norm(reading: _Reading) -> None:
    uses_input = reading.left.pop("use_input_stats")
    if reading.settings["track_running_stats"]:
        reading.training = uses_input
    else:
        require(uses_input)


def _embedding(reading: _Reading) -> None:
    index = reading.left.pop("padding_idx")
    require(isinstance(index, int) and index >= -1)
    reading.settings["padding_idx"] = None if index == -1 else index


def _pool(reading: _Reading) -> None:
    if reading.left.get("stride") == []:
        del reading.left["stride"]
    sizes = reading.left.get("output_size", [])
    require(isinstance(sizes, list))
    for index, size in enumerate(sizes):
        if operands(size, "size") == [reading.inputs[0], index + 2]:
            sizes[index] = None


def _pad(reading: _Reading) -> None:
    reading.expect(mode=_PAD_MODES[reading.family])
    amounts = reading.left.get("pad", reading.left.get("padding"))
    require(isinstance(amounts, list) and len(amounts) == 2 * reading.rank)
    if reading.family == "ZeroPad":
        require(reading.left.pop("value") in (0, None))


def _upsample(reading: _Reading) -> None:
    mode = reading.term.name.removeprefix("upsample_")[:-2]
    size, factors = reading.left.pop("output_size"), reading.left.pop("scale_factors", None)
    corners = reading.left.pop("align_corners", None) or None
    reading.settings.update(size=size, scale_factor=factors)
    if reading.family == "Upsample":
        reading.settings.update(mode=mode, align_corners=corners)
    else:
        require(bool(corners) == (mode == "bilinear"))


def _loss(reading: _Reading) -> None:
    require(isinstance(reading.left["reduction"], int))
    require(reading.left["reduction"] in _REDUCTIONS)
    reading.left["reduction"] = _REDUCTIONS[reading.left["reduction"]]
    items = [(operands(each, "item") or [None])[0] for each in reading.inputs]
    if reading.family in _BROADCASTING and (given := operands(items[0], "broadcast_tensors")):
        require(items[1] is items[0] and [each.index for each in reading.inputs] == [0, 1])
        require(isinstance(given[0], list) and len(given[0]) == 2)
        reading.inputs = given[0]


_READERS: dict[str, Callable[[_Reading], None]] = {
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "BatchNorm": _batch_norm,
    "SyncBatchNorm": _batch_norm,
    "InstanceNorm": _instance_norm,
    "Embedding": _embedding,
    "Softmax2d": lambda reading: reading.expect(dim=-3),
    "ReLU6": lambda reading: reading.expect(min_val=0, max_val=6),
    **dict.fromkeys(("Upsample", "UpsamplingBilinear", "UpsamplingNearest"), _upsample),
    **dict.fromkeys(("MaxPool", "AvgPool", "AdaptiveMaxPool", "AdaptiveAvgPool"), _pool),
    **dict.fromkeys(_PAD_MODES, _pad),
    **{name: _loss for name in _OPERATORS if name.endswith("Loss")},
}


def _as_linear(value: Any) -> Any:
    """Rewrites `addmm` or `matmul`, which old traces hold for a linear layer, as `linear`."""
    bias = None
    if (parts := operands(value, "addmm")) and parts[3:] == [1, 1] and not value.in_place:
        bias, *factors = parts[:3]
    else:
        product = value
        if (parts := operands(value, "add")) and parts[2] == 1:
            product, bias = parts[:2]
        factors = operands(product, "matmul") or []
    if factors and (weight := operands(factors[1], "t")) and not factors[1].in_place:
        return Term("linear", {"input": factors[0], "weight": weight[0], "bias": bias})
    return value


def _batched(value: Any) -> Any:
    """Strips the `unsqueeze` and `squeeze` that the layer applies to an unbatched input."""
    outer = operands(value, "squeeze")
    if outer and outer[1:] == [0] and isinstance(inner := outer[0], Term):
        added = operands(inner.arguments.get("input"), "unsqueeze")
        if added and added[1] == 0 and not value.in_place:
            arguments = {**inner.arguments, "input": added[0]}
            return Term(inner.name, arguments, defaults=inner.defaults)
    return value


def _formula_input(name: str, result: Any) -> Any:
    """The input of Identity, Tanhshrink or Softsign, which have no operator of their own."""
    if name == "Identity":
        return result
    if name == "Tanhshrink" and (parts := operands(result, "sub")):
        require(operands(parts[1], "tanh") == parts[:1] and parts[2:] == [1])
        return parts[0]
    require(name == "Softsign" and (parts := operands(result, "div")) and len(parts) == 2)
    added = operands(result.operands[1], "add") or [None]
    require(operands(added[0], "abs") == result.operands[:1] and added[1:] == [1, 1])
    require(type(added[1]) is int)
    return result.operands[0]


def match_formula(name: str, instance: Instance, expression: Expression) -> Match:
    given = _formula_input(name, expression.result)
    require(isinstance(given, Argument) and not expression.effects)
    require(not any(term.in_place for term in expression.terms))
    return Match({}, StockCall((given,)))


def match_operator(name: str, instance: Instance, expression: Expression) -> Match:
    family, rank = _family(name)
    term, settings = expression.result, {}
    # The checks below allow in-place work only in the last operator and in separate effects.
    changes = (each for each in expression.terms if each.in_place and each is not term)
    require(all(any(each is effect for effect in expression.effects) for each in changes))
    if family == "Linear":
        term = _as_linear(term)
    elif family in ("Conv", "ConvTranspose", "InstanceNorm") or name in ("Dropout1d", "Dropout3d"):
        term = _batched(term)
    elif "MaxPool" in family and isinstance(term, tuple) and len(term) == 2:
        term, indices = term
        require(isinstance(term, Term) and isinstance(indices, Term))
        require(indices.arguments is term.arguments and indices.index == 1)
        settings["return_indices"] = True
    pattern = _OPERATORS.get(name, _OPERATORS.get(family, "")).format(rank)
    require(isinstance(term, Term) and term.index == 0 and re.fullmatch(pattern, term.name))
    reading = _Reading(name, instance, term, list(expression.effects))
    if read := _READERS.get(name, _READERS.get(family)):
        read(reading)
    settings |= reading.settings | ({"inplace": True} if term.in_place else {})
    registered = own_tensors(instance, "parameter") | own_tensors(instance, "buffer")
    for key, value in reading.left.items():
        setting = _SETTING_NAMES.get(key, key)
        if key in _TENSORS:
            require(value == (Own(key) if key in registered else None))
        elif setting in parameters(name):
            settings[setting] = value
        elif key not in _BACKEND_FLAGS:
            require(term.defaults and key in term.defaults and term.defaults[key] == value)
    require(all(isinstance(each, Argument) for each in reading.inputs) and not reading.effects)
    require(is_literal([reading.training, *settings.values()]))
    return Match(settings, StockCall(tuple(reading.inputs)), reading.training, reading.guess)
