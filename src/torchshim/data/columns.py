"""Arrays as the shim's gather takes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torchshim._native import _ffi
from torchshim._native.handle import Handle
from torchshim._native.library import lib
from torchshim._native.request import Opaque, Request
from torchshim.tensor import DType, Values, is_numpy

if TYPE_CHECKING:
    from torchshim._arrays import Array


class Column(NamedTuple):
    parts: tuple[Any, ...]  # arrays with like rows, laid end to end
    route: Array | None = None  # for each row of the dataset, its place in them, as int64


def _describe(part: Any) -> object:
    """A NumPy array crosses as raw memory, so that no layout needs a copy."""
    if not is_numpy(part):
        return part
    from torchshim._arrays import torch_dtype_name

    dtype = DType(torch_dtype_name(part))
    number_bytes = part.itemsize // (2 if part.dtype.kind == "c" else 1)
    swap_bytes = 0 if part.dtype.isnative else number_bytes
    # The view keeps the memory, and makes NumPy refuse to resize it.
    view = part.view()
    return Opaque(view), view.ctypes.data, dtype, view.shape, view.strides, swap_bytes


class NativeColumns(Handle, struct="ts_dataset"):
    """`fix_sizes` forbids resizing the tensors, which worker threads may be reading."""

    _ptr: _ffi.ts_dataset

    def __init__(self, columns: Sequence[Column], rows: int, fix_sizes: bool) -> None:
        addresses = [None if route is None else route.ctypes.data for _, route in columns]
        routes = list(dict.fromkeys(addresses))
        described = [
            (list(map(_describe, column.parts)), routes.index(address))
            for column, address in zip(columns, addresses, strict=True)
        ]
        self._own(lib.ts_dataset_from_columns(Values(described), Request(routes), rows, fix_sizes))
