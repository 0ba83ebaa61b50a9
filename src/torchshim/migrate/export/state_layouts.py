"""Describes all the values that an attribute has from call to call.

A layout has the attribute's containers, with one of the classes below for each leaf. It starts as
the description of one value, and is widened until each call's new value fits it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

from torchshim._common.torch_internals import is_nn_module
from torchshim._common.trees import leaves, map_leaves
from torchshim.migrate.export import numbers, state
from torchshim.migrate.export.internals import torch_symbols
from torchshim.migrate.export.refusal import Unsupported
from torchshim.migrate.export.tensor_list import TensorList

Sizes = Mapping[str, Any]
"""The sizes of a call's arguments, by names such as `x.size(0)`."""


@dataclass(frozen=True)
class Fixed:
    value: Any


@dataclass(frozen=True)
class Number:
    """Any bool, int or float. For a size, `seen` is a value that it had, to size the buffer."""

    kind: type
    seen: int = 0


@dataclass(frozen=True)
class InputSize:
    """A dynamic size of the latest call's arguments. `most` is its upper bound, if it has one."""

    name: str
    seen: int
    most: int | None


@dataclass(frozen=True)
class Array:
    shape: tuple[Fixed | Number | InputSize, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class Rows:
    """A list of tensors of any length, held as one tensor."""

    stacked: Array


@dataclass(frozen=True)
class Settings:
    """An object of one of the model's own classes, whose fields are constant plain values."""

    class_name: str
    fields: dict[str, Any]


def _kind(number: Any) -> type | None:
    kinds = (bool, torch.SymBool), (int, torch.SymInt), (float, torch.SymFloat)
    return next((kind[0] for kind in kinds if isinstance(number, kind)), None)


def _described_number(number: Any, sizes: Sizes) -> Fixed | Number | InputSize:
    if not isinstance(number, numbers.SYMBOLIC):
        return Fixed(number)
    if not isinstance(number, torch.SymInt):
        return Number(bool if isinstance(number, torch.SymBool) else float)
    if is_concrete_int(number):
        return Fixed(int(number))
    seen, most = torch_symbols.example_and_bound(number)
    equal = (name for name, size in sizes.items() if statically_known_true(size == number))
    return InputSize(name, seen, most) if (name := next(equal, None)) else Number(int, seen)


def described(value: Any, sizes: Sizes) -> Any:
    def layout(leaf: Any) -> Any:
        if isinstance(leaf, TensorList):
            return _rows(layout(leaf.stacked))
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            shape = tuple(_described_number(size, sizes) for size in leaf.shape)
            return Array(shape, leaf.dtype, leaf.device)
        if leaf is None or isinstance(leaf, (str, torch.device, torch.dtype)) or _kind(leaf):
            return _described_number(leaf, sizes)
        if state.is_object(leaf) and not is_nn_module(leaf):
            fields = map_leaves(layout, vars(leaf))
            if all(isinstance(each, Fixed) for _, each in leaves(fields)):
                return Settings(type(leaf).__name__, map_leaves(lambda x: x.value, fields))
        raise Unsupported(f"a program cannot keep a {type(leaf).__name__} from call to call")

    return map_leaves(layout, value)


def _rows(stacked: Array) -> Rows:
    return Rows(replace(stacked, shape=(Number(int), *stacked.shape[1:])))


def _kind_and_size(layout: Any) -> tuple[type | None, int]:
    if isinstance(layout, Fixed):
        return _kind(layout.value), layout.value if type(layout.value) is int else 0
    if isinstance(layout, (Number, InputSize)):
        return getattr(layout, "kind", int), layout.seen
    return None, 0


def _as_rows(layout: Any, like: Rows | None, sizes: Sizes) -> Rows | None:
    if not isinstance(layout, list):
        return layout if isinstance(layout, Rows) else like
    for item in layout:
        if not isinstance(item, Array):
            raise Unsupported("a program can keep a list whose length changes only of tensors")
        rows = Rows(replace(item, shape=(Number(int), *item.shape)))
        like = widened(like, rows, sizes) if like else rows
    return like


def widened(layout: Any, other: Any, sizes: Sizes) -> Any:
    """A layout for the values of both. It equals `layout` if that has room for the `other`."""
    if isinstance(layout, dict) and isinstance(other, dict) and list(layout) == list(other):
        return {key: widened(item, other[key], sizes) for key, item in layout.items()}
    is_sequence = isinstance(layout, (list, tuple)) and isinstance(other, (list, tuple))
    if is_sequence and len(layout) == len(other) and not hasattr(layout, "_fields"):
        return type(layout)(widened(a, b, sizes) for a, b in zip(layout, other, strict=True))
    if isinstance(layout, (list, Rows)) and isinstance(other, (list, Rows)):
        ours: Any = _as_rows(layout, None, sizes)
        theirs: Any = _as_rows(other, ours, sizes)
        return Rows(widened((ours or theirs).stacked, theirs.stacked, sizes))
    if isinstance(layout, Array) and isinstance(other, Array):
        kinds = {(len(each.shape), each.dtype, each.device) for each in (layout, other)}
        if len(kinds) == 1:
            return replace(layout, shape=widened(layout.shape, other.shape, sizes))
        raise Unsupported("its tensor changes its rank, dtype or device after the first call")
    if repr(layout) == repr(other):  # Unlike `==`, this tells 0.0 from -0.0, and 1 from True.
        return layout
    if isinstance(layout, InputSize) and isinstance(other, Fixed):  # as in a rehearsal
        size = sizes.get(layout.name)
        if isinstance(size, int) and size == other.value:
            return layout
    if isinstance(layout, InputSize) and layout.name == getattr(other, "name", None):
        return layout
    (kind, size), (other_kind, other_size) = _kind_and_size(layout), _kind_and_size(other)
    if kind is None or kind is not other_kind:
        raise Unsupported(
            "after the first call, a program can change only tensors, numbers and lists of tensors"
        )
    return layout if isinstance(layout, Number) else Number(kind, max(size, other_size))


def has_room(layout: Any, other: Any, sizes: Sizes) -> bool:
    try:
        return repr(widened(layout, other, sizes)) == repr(layout)
    except Unsupported:
        return False
