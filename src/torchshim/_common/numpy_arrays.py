"""NumPy arrays on their way to and from native tensors. Imported only once NumPy is in use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchshim._native.library import lib, take

Array = np.ndarray[Any, Any]

_ITEM_SIZES = {"b": (1,), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8), "f": (2, 4, 8), "c": (8, 16)}


def torch_dtype_name(array: Array) -> str:
    """Raises TypeError if torch cannot hold the array's values."""
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("torch has no masked arrays: pass array.filled() and the mask")
    if array.itemsize not in _ITEM_SIZES.get(array.dtype.kind, ()):
        raise TypeError(f"torch has no dtype for NumPy's {array.dtype}")
    return str(array.dtype.name)


def shareable(array: Array) -> Array:
    """The array itself if torch can read and write it where it is, or else a copy."""
    name = torch_dtype_name(array)
    fits = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if fits and array.flags.writeable and array.flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, dtype=name, order="C")


class _LentMemory:
    """The `base` object of a NumPy array over foreign memory. `owner` keeps that memory alive."""

    def __init__(
        self,
        address: int,
        kind: str,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        owner: object,
    ) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "typestr": kind,
            "shape": shape,
            "strides": strides,
        }


def array_at(
    address: int, kind: str, shape: Sequence[int], strides: Sequence[int], owner: object
) -> Array:
    return np.asarray(_LentMemory(address, kind, tuple(shape), tuple(strides), owner))


def view_of(impl: int) -> Array | None:
    """An array over the memory of a TensorImpl, or None if NumPy cannot hold it."""
    exposed = take(lib.ts_tensor_expose(impl))
    if exposed is None:
        return None
    address, kind, shape, *_ = exposed
    return array_at(*exposed) if address else np.zeros(shape, kind)
