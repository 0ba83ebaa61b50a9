"""Addresses, strides and strided views, for both tensors and NumPy arrays."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from torchshim._common.numpy_arrays import array_at

GEOMETRY = operator.attrgetter("shape", "strides", "dtype")
"""What a program can change in a NumPy array, apart from its values."""


def address_of(array: Any) -> int:
    is_tensor = isinstance(array, torch.Tensor)
    return int(array.data_ptr() if is_tensor else array.__array_interface__["data"][0])


def strides_of(array: Any) -> tuple[int, ...]:
    """In bytes."""
    if isinstance(array, torch.Tensor):
        return tuple(stride * array.itemsize for stride in array.stride())
    return tuple(array.strides)


def span_of(array: Any) -> tuple[int, int]:
    """The address of its lowest byte, and of the one after its highest."""
    start = address_of(array)
    if 0 in array.shape:
        return start, start
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, strides_of(array), strict=True)]
    low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
    return start + low, start + high + array.itemsize


def overlap(first: Any, second: Any) -> bool:
    """Whether they may share memory. Two that start at one address do, even if one is empty."""
    (low, high), (other_low, other_high) = span_of(first), span_of(second)
    return low == other_low or max(low, other_low) < min(high, other_high)


def view_of(array: Any, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Any:
    """A view of the same kind and dtype. `strides` and `offset` are in bytes."""
    if isinstance(array, torch.Tensor):
        size = array.itemsize
        first = int(array.storage_offset()) + offset // size
        return array.as_strided(shape, [stride // size for stride in strides], first)
    return array_at(address_of(array) + offset, array.dtype.str, shape, strides, array)
