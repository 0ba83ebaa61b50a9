"""Describes arrays to the C++ code that gathers batches (copies their rows out of a dataset)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torchshim._common.torch_internals import torch_wrapper
from torchshim._native import _ffi
from torchshim._native.handle import Handle
from torchshim._native.library import lib, take
from torchshim._native.request import Opaque, Request
from torchshim.tensor import DType, Values, is_numpy

if TYPE_CHECKING:
    from torchshim._common.numpy_arrays import Array
    from torchshim.data.dataset_snapshot import DatasetSnapshot


class Column(NamedTuple):
    parts: tuple[Any, ...]  # arrays with the same dtype and row shape, read as if concatenated
    route: Array | None = None  # the int64 position in `parts` of each dataset row
    dtype: Any = None  # the torch dtype to convert to, if any

    def copied(self, snapshot: DatasetSnapshot) -> Column:
        return self._replace(parts=tuple(map(snapshot.array, self.parts)))


class DatasetChanged(Exception):
    """The plan no longer fits its dataset."""


def _describe(part: Any) -> object:
    """Passes a NumPy array as raw memory, so that it needs no copy whatever its strides."""
    if not is_numpy(part):
        return part
    from torchshim._common.numpy_arrays import torch_dtype_name

    dtype = DType(torch_dtype_name(part))
    number_bytes = part.itemsize // (2 if part.dtype.kind == "c" else 1)
    swap_bytes = 0 if part.dtype.isnative else number_bytes
    # The view keeps the memory, and makes NumPy refuse to resize it.
    view = part.view()
    return Opaque(view), view.ctypes.data, dtype, view.shape, view.strides, swap_bytes


class NativeColumns(Handle, struct="ts_dataset"):
    """Columns held in C++. `fix_sizes` forbids resizing tensors that worker threads may read."""

    _ptr: _ffi.ts_dataset

    def __init__(self, columns: Sequence[Column], rows: int, fix_sizes: bool) -> None:
        addresses = [None if route is None else route.ctypes.data for _, route, _ in columns]
        routes = list(dict.fromkeys(addresses))
        described = [
            (list(map(_describe, column.parts)), routes.index(address), column.dtype)
            for column, address in zip(columns, addresses, strict=True)
        ]
        self._own(lib.ts_dataset_from_columns(Values(described), Request(routes), rows, fix_sizes))


class Gatherer(Handle, struct="ts_gatherer"):
    """Gathers batches of up to `batch_size` rows, and reuses their memory once it is free."""

    _ptr: _ffi.ts_gatherer

    def __init__(self, columns: NativeColumns, batch_size: int, pin_memory: bool) -> None:
        self._own(lib.ts_gatherer_new(columns._ptr, batch_size, pin_memory))


class ColumnReader:
    """Gathers batches of any size on the calling thread."""

    def __init__(self, columns: Sequence[Column], rows: int) -> None:
        self._columns, self._rows = columns, rows
        self._native: NativeColumns | None = None  # made for the first batch
        self._gatherers: dict[tuple[int, bool], Gatherer] = {}
        # The latest read's size in bytes, whether it pinned, and its gatherer.
        self.latest: tuple[int, bool, Any] = -1, False, None

    def _gatherer_for(self, size: int, pin_memory: bool) -> Any:
        """Keeps a gatherer for each power-of-two batch size. A new largest size drops the rest."""
        self._native = self._native or NativeColumns(self._columns, self._rows, fix_sizes=False)
        key = (size // 8 - 1).bit_length(), pin_memory
        if (gatherer := self._gatherers.get(key)) is None:
            kept = self._gatherers if key < max(self._gatherers, default=key) else {}
            gatherer = Gatherer(self._native, 1 << key[0], pin_memory)
            self._gatherers = kept | {key: gatherer}
        self.latest = size, pin_memory, gatherer._ptr
        return gatherer._ptr

    def read(self, rows: bytes, pin_memory: bool = False) -> list[Any]:
        """Returns a tensor for each column. `rows` holds int64 indices. May raise IndexError."""
        size, pins, gatherer = self.latest
        if size != len(rows) or pins != pin_memory:
            gatherer = self._gatherer_for(len(rows), pin_memory)
        tensors: list[Any] | None = take(
            lib.ts_gatherer_gather(gatherer, rows, len(rows) >> 3), torch_wrapper()
        )
        if tensors is None:
            raise DatasetChanged
        return tensors
