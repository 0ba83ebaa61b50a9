"""Other inputs, made from an example, on which a trace should still hold."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from torchshim.tracing.example import Arguments

Change = Callable[[torch.Tensor], torch.Tensor]
Axes = frozenset[tuple[int, int]]  # (position of the tensor, axis)

_MAX_AXIS_GROUPS = 16
_SMALL_INPUT = 4096


class Variant(NamedTuple):
    description: str
    arguments: Arguments


class Variants:
    """Each public method yields the variants for one word in `vary`."""

    def __init__(self, example: Arguments, seed: int) -> None:
        self._example = example.fresh()
        self._tensors: list[torch.Tensor] = self._example.arrays()
        self._generator = torch.Generator().manual_seed(seed)
        self._random = random.Random(seed)

    def _changed(self, description: str, change: Change) -> Variant:
        def keeping_flag(tensor: torch.Tensor) -> torch.Tensor:
            changed = change(tensor.detach()) if tensor.layout == torch.strided else tensor.detach()
            return changed.requires_grad_(tensor.requires_grad and changed.is_floating_point())

        return Variant(description, self._example.map_arrays(keeping_flag))

    def _draw(self, like: torch.Tensor, shape: tuple[int, ...] | None = None) -> torch.Tensor:
        """Values in the range of `like`, so that token ids and indices stay valid."""
        shape = tuple(like.shape) if shape is None else shape
        if like.is_complex():
            return torch.randn(shape, generator=self._generator, dtype=torch.cdouble).to(like)
        known = like.double()[like.double().isfinite()]
        low, high = (known.min().item(), known.max().item()) if known.numel() else (0.0, 0.0)
        if low == high:
            # Off the CPU, an index out of range cannot be caught and skipped.
            low, high = (min(low, 0), max(high, 0)) if high or not like.is_cpu else (0, 1)
        unit = torch.rand(shape, generator=self._generator, dtype=torch.float64)
        if like.is_floating_point():
            return (low + unit * (high - low)).to(like)
        return (low + unit * (high - low + 1)).floor().clamp(low, high).to(like)

    def _value_changes(self) -> dict[str, Change]:
        def on_floats(change: Change, otherwise: Change = self._draw) -> Change:
            return lambda tensor: (
                change(tensor) if tensor.is_floating_point() else otherwise(tensor)
            )

        def normal(tensor: torch.Tensor) -> torch.Tensor:
            return torch.randn(tensor.shape, generator=self._generator).to(tensor)

        def filled(pick: Change) -> Change:
            return lambda t: pick(t).expand_as(t).clone() if t.numel() and not t.is_complex() else t

        return {
            "other values": self._draw,
            "negated values": on_floats(torch.neg),
            "normal values": on_floats(normal),
            "large positive values": on_floats(
                lambda t: (normal(t).abs() + 1) * 300, filled(torch.max)
            ),
            "large negative values": on_floats(
                lambda t: (normal(t).abs() + 1) * -300, filled(torch.min)
            ),
            "small values": on_floats(lambda t: normal(t) / 1000),
            "zeros": on_floats(torch.zeros_like),
        }

    def values(self) -> Iterator[Variant]:
        changes = self._value_changes()
        for description, change in changes.items():
            yield self._changed(description, change)
        # A condition may compare one input with another.
        for _ in range(4 if len(self._tensors) > 1 else 0):
            yield self._changed(
                "mixed values", lambda t: self._random.choice([*changes.values()])(t)
            )

    def _axis_groups(self) -> list[tuple[int, Axes]]:
        """Axes of one length may be one dimension, such as the batch, or equal by chance."""
        axes = [
            (position, axis, length)
            for position, tensor in enumerate(self._tensors)
            for axis, length in enumerate(tensor.shape)
        ]
        keys: list[Callable[[int, int], object]] = [
            lambda p, a: a,
            lambda p, a: None,
            lambda p, a: (p, a),
        ]
        groups = (
            (
                length,
                frozenset((p, a) for p, a, n in axes if n == length and key(p, a) == key(*first)),
            )
            for key in keys
            for *first, length in axes
        )
        whole = (group for group in dict.fromkeys(groups) if not self._splits_companions(group[1]))
        return list(whole)[:_MAX_AXIS_GROUPS]

    def _splits_companions(self, axes: Axes) -> bool:
        """Integer tensors of one shape, such as token ids and their mask, keep one shape."""
        shapes = [None if t.is_floating_point() else t.shape for t in self._tensors]
        return any(
            shapes[position] is not None and shape == shapes[position] and (other, axis) not in axes
            for position, axis in axes
            for other, shape in enumerate(shapes)
        )

    def _resized(
        self, axes: Axes, length: int, positions: Iterator[int], tensor: torch.Tensor
    ) -> torch.Tensor:
        position = next(positions)
        shape = [length if (position, axis) in axes else n for axis, n in enumerate(tensor.shape)]
        resized = self._draw(tensor, tuple(shape))
        kept = tuple(slice(min(old, new)) for old, new in zip(tensor.shape, shape, strict=True))
        resized[kept] = tensor[kept]
        return resized

    def sizes(self) -> Iterator[Variant]:
        is_small = sum(tensor.numel() for tensor in self._tensors) <= _SMALL_INPUT
        for old, axes in self._axis_groups():
            lengths = [
                old + 1,
                old * 2,
                old - 1,
                1,
                *([old * 16] if is_small and len(axes) < 4 else []),
            ]
            for length in dict.fromkeys(n for n in lengths if 0 < n != old):
                change = functools.partial(self._resized, axes, length, itertools.count())
                yield self._changed("other sizes", change)

    def dtypes(self) -> Iterator[Variant]:
        def cast(dtype: torch.dtype, floats: bool, tensor: torch.Tensor) -> torch.Tensor:
            is_integer = tensor.dtype in (
                torch.int64,
                torch.int32,
                torch.int16,
                torch.int8,
                torch.uint8,
            )
            return (
                tensor.to(dtype)
                if (tensor.is_floating_point() if floats else is_integer)
                else tensor
            )

        casts = [
            (dtype, True) for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)
        ]
        for dtype, floats in [*casts, (torch.int64, False), (torch.int32, False)]:
            variant = self._changed("other dtypes", functools.partial(cast, dtype, floats))
            if variant.arguments.describe() != self._example.describe():
                yield variant

    def ranks(self) -> Iterator[Variant]:
        yield self._changed("a leading dimension more", lambda t: torch.stack([t, self._draw(t)]))
        yield self._changed(
            "a trailing dimension more", lambda t: torch.stack([t, self._draw(t)], -1)
        )
        yield self._changed("a dimension less", lambda t: t[0] if t.dim() and len(t) else t)
