"""The arguments on which a scripted module is compared with a stock layer."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchshim.migrate.decompile.stock.constructors import spatial_rank
from torchshim.migrate.decompile.stock.guard import LARGEST_THRESHOLD

Probe = dict[str, Any]
"""Arguments by the names that the stock `forward` gives them."""

_LARGE = LARGEST_THRESHOLD + 1
_MAGNITUDES = (1.0, 1e-3, 1e5)
_CHANNELS = ("in_channels", "num_features", "num_channels", "num_parameters")
# A prime, so that no two rows of a large tensor are equal.
_PERIOD = 65521
_MOST_ELEMENTS = 2**24


class Draw:
    """Random tensors on the CPU, from a generator of its own."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        count = torch.Size(shape).numel()
        drawn = torch.randn(min(count, _PERIOD), generator=self._generator, device="cpu")
        return drawn.repeat(count // _PERIOD + 1)[:count].view(shape)

    def indices(self, bound: int, *shape: int) -> Tensor:
        return torch.randint(bound, shape, generator=self._generator, device="cpu")


def _largest(module: nn.Module, name: str, default: int) -> int:
    value = getattr(module, name, None)
    numbers = value if isinstance(value, (tuple, list)) else [value]
    return max((abs(number) for number in numbers if isinstance(number, int)), default=default)


def _shapes(module: nn.Module) -> list[tuple[int, ...]]:
    """Inputs of several ranks and batch sizes, most of which the layer takes."""
    leading = [(2,), (1,), (_LARGE,), (), (2, 3), (2, 1, 3), (1, 2, 1, 2)]
    last = getattr(module, "normalized_shape", None) or [getattr(module, "in_features", 0)]
    if last[0]:
        return [(*batch, *last) for batch in leading]
    if isinstance(module, nn.Unflatten):
        size = abs(torch.Size(module.unflattened_size).numel())
        lengths = range(max(int(module.dim) + 1, -int(module.dim)), 6)
        return [tuple(size if i == int(module.dim) % n else 2 for i in range(n)) for n in lengths]
    factor = _largest(module, "upscale_factor", 1) ** 2 * _largest(module, "groups", 2)
    channels = next((vars(module)[key] for key in _CHANNELS if key in vars(module)), 2 * factor)
    window = _largest(module, "kernel_size", 2) * _largest(module, "dilation", 1)
    side = max(window + _largest(module, "stride", 2), _largest(module, "padding", 0) + 1)
    step = _largest(module, "downscale_factor", 1)
    sides = [(side + index) * step for index in range(3)]
    named = spatial_rank(type(module).__name__)
    ranks = [named] if named else range(4)
    shapes = [(*batch, channels, *sides[:rank]) for rank in ranks for batch in leading[:4]]
    affordable = [shape for shape in shapes if torch.Size(shape).numel() <= _MOST_ELEMENTS]
    return [*affordable, (_LARGE, channels)]


def _one_input(module: nn.Module, draw: Draw) -> Iterator[tuple[Tensor, ...]]:
    shapes = _shapes(module)
    # Each magnitude meets the first shape, and each shape some magnitude.
    pairs = [(shapes[0], size) for size in _MAGNITUDES[1:]]
    for shape, magnitude in [*pairs, *zip(shapes, itertools.cycle(_MAGNITUDES))]:
        yield (draw(*shape) * magnitude,)


def _several_inputs(module: nn.Module, count: int, draw: Draw) -> Iterator[tuple[Tensor, ...]]:
    """For losses and distances: values, probabilities, signs and classes as the last argument."""
    for batch, magnitude in zip([(2,), (_LARGE,), (2, 3), (1,), ()], itertools.cycle(_MAGNITUDES)):
        if isinstance(module, nn.Bilinear):
            yield draw(*batch, module.in1_features) * magnitude, draw(*batch, module.in2_features)
            continue
        values = [draw(*batch, 5) * magnitude for _ in range(count)]
        yield tuple(values)
        yield tuple(value.sigmoid() for value in values)
        for last in (draw(*batch, 5).sign(), draw(*batch).sign(), draw.indices(3, *batch[:1])):
            yield *values[:-1], last


def _lookups(module: nn.Embedding | nn.EmbeddingBag, draw: Draw) -> Iterator[Probe]:
    for shape in [(2, 3), (1, 1), (_LARGE, _LARGE), (_LARGE,), (), (2, 1, 3)]:
        indices = draw.indices(module.num_embeddings, *shape)
        indices.view(-1)[:2] = module.padding_idx or 0
        yield {"input": indices}
        if isinstance(module, nn.EmbeddingBag) and len(shape) == 1:
            yield {"input": indices, "offsets": torch.tensor([0, 3, _LARGE])}
        elif isinstance(module, nn.EmbeddingBag):
            yield {"input": indices, "per_sample_weights": draw(*shape)}


def _recurrent(module: nn.RNNBase | nn.RNNCellBase, draw: Draw) -> Iterator[Probe]:
    is_cell = isinstance(module, nn.RNNCellBase)
    stack = () if isinstance(module, nn.RNNCellBase) else (len(module.all_weights),)
    for batch, magnitude in zip([(2,), (1,), (_LARGE,), ()], itertools.cycle(_MAGNITUDES)):
        steps = (3, *batch)[:: -1 if getattr(module, "batch_first", False) else 1]
        values = draw(*(batch if is_cell else steps), module.input_size) * magnitude
        state: Any = draw(*stack, *batch, getattr(module, "proj_size", 0) or module.hidden_size)
        if isinstance(module, (nn.LSTM, nn.LSTMCell)):
            state = state, draw(*stack, *batch, module.hidden_size)
        inputs: list[Any] = [values]
        if batch == (2,) and not is_cell:
            sequences = [draw(length, module.input_size) for length in (2, 3)]
            inputs.append(nn.utils.rnn.pack_sequence(sequences, enforce_sorted=False))
        for given in inputs:
            yield {"input": given}
            yield {"input": given, "hx": state}


def _attention(module: nn.Module, names: list[str], draw: Draw) -> Iterator[Probe]:
    attention = next(each for each in module.modules() if isinstance(each, nn.MultiheadAttention))
    widths = {"key": attention.kdim, "value": attention.vdim}
    sequences = [
        name for name in names if name in ("query", "key", "value", "src", "tgt", "memory")
    ]
    masks = [name for name in names if name.endswith("_mask")]
    for batch in [(2,), (_LARGE,), ()]:
        steps = (3, *batch)[:: -1 if attention.batch_first else 1]
        given = {name: draw(*steps, widths.get(name, attention.embed_dim)) for name in sequences}
        yield given
        if batch != (2,):
            continue
        padding = torch.tensor([[False, False, False], [False, False, True]])
        hidden = {name: padding if "padding" in name else torch.eye(3).bool() for name in masks}
        yield from ({**given, name: mask} for name, mask in hidden.items())
        yield given | {name: draw(*mask.shape) for name, mask in hidden.items()}
        causal = {name: torch.ones(3, 3).triu(1).bool() for name in masks if "padding" not in name}
        yield given | causal
        yield given | causal | {name: True for name in names if name.endswith("is_causal")}
        if isinstance(module, nn.MultiheadAttention):
            same = dict.fromkeys(sequences, given["query"])
            for flag in ("need_weights", "average_attn_weights"):
                yield from ({**given, flag: False}, {**same, flag: False})


def probes(module: nn.Module, draw: Draw) -> Iterator[Probe]:
    declared = inspect.signature(module.forward).parameters
    required = [name for name, each in declared.items() if each.default is each.empty]
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
        yield from _lookups(module, draw)
    elif isinstance(module, (nn.RNNBase, nn.RNNCellBase)):
        yield from _recurrent(module, draw)
    elif any(isinstance(each, nn.MultiheadAttention) for each in module.modules()):
        yield from _attention(module, list(declared), draw)
    elif len(required) > 1:
        for values in _several_inputs(module, len(required), draw):
            yield dict(zip(required, values, strict=True))
    else:
        for (value,) in _one_input(module, draw):
            yield {required[0]: value}
            if "output_size" in declared and value.dim() == spatial_rank(type(module).__name__) + 2:
                yield {required[0]: value, "output_size": _smallest_output(module, value)}


def _smallest_output(module: Any, value: Tensor) -> list[int]:
    """Of a transposed convolution."""
    settings = module.stride, module.padding, module.dilation, module.kernel_size
    return [
        (size - 1) * stride - 2 * padding + dilation * (kernel - 1) + 1
        for size, stride, padding, dilation, kernel in zip(value.shape[2:], *settings, strict=True)
    ]
