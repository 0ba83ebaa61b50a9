"""Columns in memory, which the loaders gather in C++."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar

from torchshim._common.argument_checks import is_from, overrides, sequence_index, wrong_type
from torchshim._common.torch_internals import is_torch, torch_wrapper
from torchshim._native import _ffi
from torchshim.data.columns import Column, NativeColumns
from torchshim.data.rebuildable import Rebuildable
from torchshim.tensor import Tensor, Wrapper, as_tensor, is_array, is_numpy, wrapper_for

D = TypeVar("D", bound="TensorDataset")


def is_frame(value: object) -> bool:
    classes = ("pandas", "DataFrame"), ("pyarrow", "Table"), ("pyarrow", "RecordBatch")
    return any(is_from(module, name, value) for module, name in classes)


def is_table(value: object) -> bool:
    """Whether it is a table of columns. A mapping indexed by row, like a TensorDict, is not."""
    if isinstance(value, dict) and not overrides(value, dict, "__getitem__", "__len__"):
        return bool(value) and all(isinstance(key, str) for key in value)
    return is_frame(value) or is_from("numpy.lib.npyio", "NpzFile", value)


def _check_column(label: str, column: Any) -> None:
    if not is_array(column):
        raise wrong_type(label, "an array", column)
    if getattr(column, "is_nested", False):
        raise TypeError(f"{label} is a nested tensor: pad it to one shape")
    if len(column.shape) == 0:
        raise ValueError(f"{label} has no dimensions, so it has no rows")
    if is_numpy(column):
        from torchshim._common.numpy_arrays import torch_dtype_name

        try:
            torch_dtype_name(column)
        except TypeError as error:
            raise TypeError(f"{label} cannot be batched: {error}") from None


def _alias(column: Any) -> Any:
    """A view that stays on the loader's memory, even if the user rebinds the column's storage."""
    if isinstance(column, Tensor):
        return Tensor.cast(column)
    return column.view() if is_numpy(column) else column.detach()


def _selection(index: Any, length: int) -> Any:
    """An index in a form that means the same to torch and to NumPy."""
    if isinstance(index, slice):
        if index.indices(length)[2] > 0:
            return index
        index = range(length)[index]  # torch has no negative steps
    if not isinstance(index, (list, range)) and getattr(index, "ndim", 0) == 0:
        return sequence_index(index, length, "rows")
    import numpy as np

    rows = np.asarray(index.cpu() if is_torch(index) else index)
    if rows.size and rows.dtype.kind not in "biu":
        raise TypeError(f"an index list must hold integers or bools, not {rows.dtype}")
    return rows.astype(bool if rows.dtype.kind == "b" else np.int64)


class TensorDataset(Rebuildable, struct="ts_dataset"):
    """Arrays with equally many rows, which are neither copied nor written to.

    Rows and batches are tuples, or dicts if the columns have names. Each column's batches are of
    its own kind (torch, NumPy or `Tensor`), outside autograd.
    """

    _ptr: _ffi.ts_dataset
    _rows: int
    _columns: list[Any]
    _names: list[Hashable] | None
    _gives_torch: bool

    def __init__(self, /, *columns: Any, **named_columns: Any) -> None:
        if columns and named_columns:
            raise TypeError("either all columns of a TensorDataset have names, or none has")
        if len(columns) == 1 and is_table(columns[0]):
            raise TypeError("column 0 must be an array, not a table: use TensorDataset.from_table")
        self._take(columns or list(named_columns.values()), list(named_columns) or None, False)

    @classmethod
    def from_table(cls: type[D], table: Any) -> D:
        """Wraps a dict, a pandas frame or an Arrow table. Its rows are dicts of torch tensors.

        Raises TypeError for a column that does not hold numbers, and ValueError for one with nulls.
        """
        from torchshim.data.tables import columns_of

        if not (isinstance(table, Mapping) or is_frame(table)):
            raise wrong_type("the table", "a dict, a pandas frame or an Arrow table", table)
        columns, dataset = columns_of(table), object.__new__(cls)
        dataset._take(list(columns.values()), list(columns), True)
        return dataset

    def _take(
        self, columns: Sequence[Any], names: list[Hashable] | None, gives_torch: bool
    ) -> None:
        if not columns:
            raise ValueError("a TensorDataset needs at least one column")
        for name, column in zip(names or range(len(columns)), columns, strict=True):
            _check_column(f"column {name!r}", column)
        lengths = [int(column.shape[0]) for column in columns]
        if len(set(lengths)) > 1:
            shown = dict(zip(names, lengths, strict=True)) if names else lengths
            raise ValueError(f"the columns must have equally many rows, not {shown}")
        if self._ptr:
            raise TypeError(f"this {type(self).__name__} is initialized already: make a new one")
        native = NativeColumns([Column((column,)) for column in columns], lengths[0], True)
        self._ptr, self._rows, self._columns = native._ptr, lengths[0], list(map(_alias, columns))
        self._names, self._gives_torch = names, gives_torch

    def close(self) -> None:
        super().close()
        self._columns = []

    def _wrappers(self, with_mask: bool) -> list[Wrapper]:
        """For each column, the wrapper that makes its batch a torch, NumPy or `Tensor` object."""
        wrappers = [
            torch_wrapper() if self._gives_torch else wrapper_for(column)
            for column in self._columns
        ]
        # The mask is a torch tensor if any column is one, else a NumPy array if any column is one.
        for_mask = max(wrappers, key=lambda wrap: (wrap is not as_tensor, isinstance(wrap, int)))
        return wrappers + [for_mask] * with_mask

    def __len__(self) -> int:
        self._require_open()
        return self._rows

    def __getitem__(self, index: Any) -> Any:
        """A row or a slice of each column, as a view of it, or a copy of the rows in a list."""
        selection = _selection(index, TensorDataset.__len__(self))
        parts = tuple(self._select(column, selection) for column in self._columns)
        return parts if self._names is None else dict(zip(self._names, parts, strict=True))

    def _select(self, column: Any, selection: Any) -> Any:
        if isinstance(column, Tensor):
            is_row = isinstance(selection, int)
            part = column._row(selection) if is_row else Tensor(column.torch()[selection])
            return part.torch() if self._gives_torch else part
        if self._gives_torch and is_numpy(column):
            import torch

            from torchshim._common.numpy_arrays import shareable

            return torch.from_numpy(shareable(column[selection, ...]))
        return column[selection]

    def _settings(self) -> dict[str, Any]:
        wrapped = [isinstance(column, Tensor) for column in self._columns]
        arrays = [c.torch().detach() if isinstance(c, Tensor) else c for c in self._columns]
        return {
            "columns": arrays,
            "wrapped": wrapped,
            "names": self._names,
            "gives_torch": self._gives_torch,
        }

    def _rebuild(self, settings: dict[str, Any]) -> None:
        pairs = zip(settings["columns"], settings["wrapped"], strict=True)
        columns = [Tensor(array) if is_wrapped else array for array, is_wrapped in pairs]
        self._take(columns, settings["names"], settings["gives_torch"])

    def _summary(self) -> str:
        return f"{len(self)} rows, {len(self._columns)} columns"
