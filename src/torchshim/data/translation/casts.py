"""Conversions between dtypes, and between tensors, arrays, lists and numbers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchshim.data.refusal import NotNative
from torchshim.data.translation.nodes import (
    Node,
    Take,
    as_numpy,
    as_tensor,
    by_numpy,
    by_torch,
    checked,
    in_range,
    reshaped,
)
from torchshim.data.translation.pictures import Picture
from torchshim.data.translation.trace import require_plain
from torchshim.data.translation.values import (
    ARRAYS,
    Varying,
    derived,
    dtype_of,
    is_integer,
    numpy_dtype,
    shape_of,
)

_SHORT_INTEGERS = torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32
_FLOATS = torch.float32, torch.float64
_GATHERED = {  # as in conversion.cpp
    *((source, target) for source in _SHORT_INTEGERS for target in (torch.int64, *_FLOATS)),
    *((source, target) for source in (torch.int64, *_FLOATS) for target in _FLOATS),
}


def is_whole(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def is_short_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize < 4


def _without_nan(batch: torch.Tensor) -> torch.Tensor:
    if batch.isnan().any():
        raise ValueError("a 16-bit float is NaN")
    return batch


def without_nan(node: Node) -> Node:
    """Fails for NaN, whose 16-bit pattern differs between torch's vector and scalar code."""
    return checked(by_torch(_without_nan, as_tensor(node), is_view=True))


def keeps_values(source: torch.dtype, target: torch.dtype) -> bool:
    if torch.bfloat16 in (source, target) or (is_whole(source) and source.itemsize == 8):
        return source == target
    return bool(np.can_cast(numpy_dtype(source), numpy_dtype(target)))


def _in_the_gather(node: Take, target: torch.dtype) -> Node | None:
    stored = dtype_of(node.column)
    is_known = target == stored or (stored, target) in _GATHERED
    if not (is_known and keeps_values(stored, node.dtype or stored)):
        return None
    return dataclasses.replace(node, dtype=None if target == stored else target)


def cast(node: Node, source: torch.dtype, target: torch.dtype, is_numpys: bool = False) -> Node:
    """Converts the dtype as torch does, or NumPy if `is_numpys`. They round float16 differently."""
    if source == target:
        return node
    if source.is_complex and not target.is_complex:
        raise NotNative("it drops the imaginary part of complex numbers")
    if isinstance(node, Take) and (gathered := _in_the_gather(node, target)):
        return gathered
    if source.is_floating_point and is_whole(target):
        # The result for an out-of-range float depends on the instruction that converts it.
        node = in_range(node, torch.iinfo(target).min, torch.iinfo(target).max)
        return by_numpy(np.ndarray.astype, node, numpy_dtype(target))
    if isinstance(node, Picture) and node.has_table and target in _FLOATS:
        return dataclasses.replace(node, table=node.table.to(target))
    if is_numpys:
        return by_numpy(np.ndarray.astype, as_numpy(node), numpy_dtype(target))
    if source.is_floating_point and (is_short_float(source) or is_short_float(target)):
        node = without_nan(node)
    return by_torch(torch.Tensor.to, as_tensor(node), target)


def cast_numbers(node: Node, source: torch.dtype, target: torch.dtype, is_numpys: bool) -> Node:
    """Converts as a library does single numbers: through a double, and only if they fit."""
    if source == target or keeps_values(source, target):
        return cast(node, source, target, is_numpys)
    if is_short_float(target):
        raise NotNative("it converts single numbers to 16-bit floats", "Convert each batch.")
    if is_whole(source) and is_whole(target):
        node = in_range(node, torch.iinfo(target).min, torch.iinfo(target).max)
    elif is_whole(source) and target != torch.bool:
        node, source = cast(node, source, torch.float64), torch.float64
    return cast(node, source, target, is_numpys)


def cast_exactly(node: Node, source: torch.dtype, target: torch.dtype, is_numpys: bool) -> Node:
    """Fails for integers on which `cast` and `cast_numbers` differ, for where either may apply."""
    if is_whole(source) and not keeps_values(source, target) and target != torch.bool:
        limits = torch.iinfo(target) if is_whole(target) else None
        node = in_range(node, *((limits.min, limits.max) if limits else (-(2**53), 2**53)))
    return cast(node, source, target, is_numpys)


def numbers_in(value: Varying, target: torch.dtype, is_numpys: bool) -> Node:
    """Converts a value number by number, as libraries convert the items of a list."""
    if target.is_floating_point and (mixed := value.as_floats()) is not None:
        return cast_numbers(mixed, torch.float64, target, is_numpys)
    return cast_numbers(value.node, dtype_of(value.example), target, is_numpys)


def converted(convert: Callable[[Any], Any], value: Varying) -> Varying:
    """The result of a function that changes only the dtype or the container of numbers."""
    before, after = value.example, convert(value.example)
    if isinstance(after, ARRAYS):
        require_plain(after)
    if type(before) in (list, tuple) and type(after) is bool:
        raise NotNative("it asks whether a list of the row is empty")
    source, target, is_numpys = dtype_of(before), dtype_of(after), not torch.is_tensor(after)
    is_numpy_to_numpy = isinstance(before, np.generic) and isinstance(
        after, (np.ndarray, np.generic)
    )
    if type(after) not in (int, list) and (isinstance(before, ARRAYS) or is_numpy_to_numpy):
        node = cast(value.node, source, target, is_numpys)
    else:
        node = numbers_in(value, target, is_numpys)
    if shape_of(after) != shape_of(before):
        if math.prod(shape_of(after)) != math.prod(shape_of(before)):
            raise NotNative("it makes a value whose size depends on the row")
        node = reshaped(node, shape_of(after))
    result = derived(after, node, value)
    is_same_number = is_integer(before) and is_integer(after) and keeps_values(source, target)
    return result.with_range_of(value) if is_same_number else result
