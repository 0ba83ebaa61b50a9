"""Columns in memory, which the loader gathers in C++."""

from __future__ import annotations

from typing import Any

from torchshim._checks import sequence_index, wrong_type
from torchshim._native import _ffi
from torchshim._native.handle import Handle
from torchshim._native.library import lib
from torchshim._native.request import Opaque
from torchshim.tensor import (
    DType,
    Tensor,
    Values,
    Wrapper,
    as_tensor,
    is_array,
    is_numpy,
    wrapper_for,
)


def _describe(column: Any) -> object:
    """A NumPy column crosses as raw memory, so that no layout needs a copy."""
    if not is_numpy(column):
        return column
    from torchshim._arrays import torch_dtype_name

    dtype = DType(torch_dtype_name(column))
    number_bytes = column.itemsize // (2 if column.dtype.kind == "c" else 1)
    swap_bytes = 0 if column.dtype.isnative else number_bytes
    # The view keeps the memory, and makes NumPy refuse to resize it.
    view = column.view()
    return Opaque(view), view.ctypes.data, dtype, view.shape, view.strides, swap_bytes


def _alias(column: Any) -> Any:
    """Stays on the memory that the loader reads, even if the user points theirs elsewhere."""
    if isinstance(column, Tensor):
        return Tensor.cast(column)
    return column.view() if is_numpy(column) else column.detach()


class TensorDataset(Handle, struct="ts_dataset"):
    """Arrays with equally many rows, which are neither copied nor written to.

    Each column's batches are of its own kind (torch, NumPy or `Tensor`), outside autograd.
    """

    _ptr: _ffi.ts_dataset

    def __init__(self, *columns: Any) -> None:
        if not columns:
            raise ValueError("a TensorDataset needs at least one column")
        for position, column in enumerate(columns):
            if not is_array(column):
                raise wrong_type(f"column {position}", "an array", column)
            if getattr(column, "is_nested", False):
                raise TypeError(f"column {position} is a nested tensor: pad it to one shape")
            if len(column.shape) == 0:
                raise ValueError(f"column {position} has no dimensions, so it has no rows")
        lengths = [int(column.shape[0]) for column in columns]
        if len(set(lengths)) > 1:
            raise ValueError(f"the columns must have equally many rows, not {lengths}")
        self._own(lib.ts_dataset_from_columns(Values(list(map(_describe, columns))), lengths[0]))
        self._rows = lengths[0]
        self._wrappers = [wrapper_for(column) for column in columns]
        self._columns = list(map(_alias, columns))

    def close(self) -> None:
        super().close()
        self._columns = []

    def _mask_wrapper(self) -> Wrapper:
        """The mask follows the columns as a call's results do: torch wins a mix, then NumPy."""
        return max(self._wrappers, key=lambda wrap: (wrap is not as_tensor, isinstance(wrap, int)))

    def __len__(self) -> int:
        self._require_open()
        return self._rows

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        """One row of each column, as a view of it."""
        index = sequence_index(index, TensorDataset.__len__(self), "rows")
        return tuple(
            column._row(index) if isinstance(column, Tensor) else column[index]
            for column in self._columns
        )

    def _summary(self) -> str:
        return f"{len(self)} rows, {len(self._wrappers)} columns"
