"""Other inputs, made from an example, on which a trace should still hold."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from torchshim.tracing.arguments import Arguments
from torchshim.tracing.verify.axis_groups import Axis, Group, axis_groups

Change = Callable[[torch.Tensor], torch.Tensor]

_SMALL_INPUT = 4096  # elements
_LARGE_VALUE = 300
_MIXED_TRIALS = 4
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Trial(NamedTuple):
    """Arguments to try, and the words that describe them in a finding."""

    description: str
    arguments: Arguments


def can_vary(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_quantized or tensor.is_meta or tensor.is_nested
    return tensor.layout == torch.strided and not is_special


def _value_range(tensor: torch.Tensor) -> tuple[float, float]:
    """The range of its finite values, widened if that is a single point."""
    finite = tensor.double()[tensor.double().isfinite()]
    low, high = (finite.min().item(), finite.max().item()) if finite.numel() else (0.0, 0.0)
    if low != high:
        return low, high
    if high == 0:
        return 0, 1
    return min(low, 0), max(high, 0)


def _filled_with(pick: Change, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() == 0 or tensor.is_complex():
        return tensor
    return pick(tensor.long()).to(tensor.dtype).expand_as(tensor).clone()


def _cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    """Floats stay floats, and integers stay integers."""
    is_of_kind = (
        tensor.is_floating_point() if dtype.is_floating_point else tensor.dtype in _INTEGERS
    )
    return tensor.to(dtype) if is_of_kind else tensor


class OtherInputs:
    """Each public method yields the trials for one word in `vary`."""

    def __init__(self, example: Arguments, seed: int) -> None:
        self._example = example.fresh()
        self._tensors: list[torch.Tensor] = list(filter(can_vary, self._example.arrays()))
        # The device is named, because the default one may be a GPU.
        self._seeded: dict[str, Any] = {
            "generator": torch.Generator().manual_seed(seed),
            "device": "cpu",
        }
        self._random = random.Random(seed)

    def _trial(self, description: str, change: Change) -> Trial:
        def changed(tensor: torch.Tensor) -> torch.Tensor:
            new = change(tensor.detach()) if can_vary(tensor) else tensor.detach()
            return new.requires_grad_(tensor.requires_grad and new.is_floating_point())

        return Trial(description, self._example.map_arrays(changed))

    def _draw(self, like: torch.Tensor, shape: tuple[int, ...] | None = None) -> torch.Tensor:
        """Values in the range of `like`, so that token ids and indices stay valid."""
        shape = tuple(like.shape) if shape is None else shape
        if like.is_complex():
            return torch.randn(shape, dtype=torch.cdouble, **self._seeded).to(like)
        low, high = _value_range(like)
        unit = torch.rand(shape, dtype=torch.float64, **self._seeded)
        if like.is_floating_point():
            return (low + unit * (high - low)).to(like)
        return (low + unit * (high - low + 1)).floor().clamp(low, high).to(like)

    def _normal(self, like: torch.Tensor) -> torch.Tensor:
        return torch.randn(like.shape, **self._seeded).to(like)

    def _large(self, like: torch.Tensor) -> torch.Tensor:
        return (self._normal(like).abs() + 1) * _LARGE_VALUE

    def _value_changes(self) -> dict[str, Change]:
        def by_dtype(for_floats: Change, for_others: Change = self._draw) -> Change:
            def change(tensor: torch.Tensor) -> torch.Tensor:
                if not tensor.is_floating_point():
                    return for_others(tensor)
                return for_floats(tensor.double()).to(tensor)  # 8-bit floats have no arithmetic

            return change

        all_largest = functools.partial(_filled_with, torch.max)
        all_smallest = functools.partial(_filled_with, torch.min)
        return {
            "other values": self._draw,
            "negated values": by_dtype(torch.neg),
            "normal values": by_dtype(self._normal),
            "large positive values": by_dtype(self._large, all_largest),
            "large negative values": by_dtype(lambda t: -self._large(t), all_smallest),
            "small values": by_dtype(lambda t: self._normal(t) / 1000),
            "zeros": by_dtype(torch.zeros_like),
        }

    def values(self) -> Iterator[Trial]:
        changes = self._value_changes()
        for description, change in changes.items():
            yield self._trial(description, change)

        def any_change(tensor: torch.Tensor) -> torch.Tensor:
            return self._random.choice(list(changes.values()))(tensor)

        if len(self._tensors) > 1:  # a condition may compare one input with another
            for _ in range(_MIXED_TRIALS):
                yield self._trial("mixed values", any_change)

    def _other_lengths(self, group: Group) -> list[int]:
        old = next(iter(group)).length
        lengths = [old + 1, old * 2, old - 1, 1]
        if len(group) < 4 and sum(tensor.numel() for tensor in self._tensors) <= _SMALL_INPUT:
            lengths.append(old * 16)
        return [length for length in dict.fromkeys(lengths) if length > 0 and length != old]

    def _resized(self, group: Group, length: int) -> Trial:
        """Keeps the example's values where they fit, and draws the rest."""
        positions = itertools.count()

        def resize(tensor: torch.Tensor) -> torch.Tensor:
            position = next(positions)
            axes = (Axis(position, dim, old) for dim, old in enumerate(tensor.shape))
            shape = tuple(length if axis in group else axis.length for axis in axes)
            resized = self._draw(tensor, shape)
            overlap = tuple(map(slice, map(min, tensor.shape, shape)))
            resized[overlap] = tensor[overlap]
            return resized

        return self._trial("other sizes", resize)

    def sizes(self) -> Iterator[Trial]:
        for group in axis_groups(self._tensors):
            for length in self._other_lengths(group):
                yield self._resized(group, length)

    def dtypes(self) -> Iterator[Trial]:
        for dtype in (*_FLOATS, torch.int64, torch.int32):
            trial = self._trial("other dtypes", functools.partial(_cast, dtype))
            if trial.arguments.describe() != self._example.describe():
                yield trial

    def ranks(self) -> Iterator[Trial]:
        yield self._trial("a leading dimension more", lambda t: torch.stack([t, self._draw(t)]))
        yield self._trial(
            "a trailing dimension more", lambda t: torch.stack([t, self._draw(t)], -1)
        )
        yield self._trial("a dimension less", lambda t: t[0] if t.dim() and len(t) else t)
