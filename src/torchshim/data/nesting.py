"""torch's dataset classes, however they are nested, as columns that can be gathered in C++.

Whatever `default_collate` would treat in a way of its own, such as a tensor that needs gradients
or parts of a column that differ in dtype, is left to it.
"""

from __future__ import annotations

import array
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from torchshim._arrays import Array, torch_dtype_name
from torchshim._checks import overrides
from torchshim._torch import collates_tensors_as_usual
from torchshim.data.columns import Column, NativeColumns
from torchshim.data.python_dataset import ROW_READERS
from torchshim.data.tensor_dataset import TensorDataset, is_frame
from torchshim.tensor import Tensor

# A batch with the number of a column in the place of each tensor.
Structure = int | list["Structure"] | dict[Hashable, "Structure"]

_CLASSES = TensorDataset, data.TensorDataset, data.Subset, data.ConcatDataset, data.StackDataset
_MAX_SPELLED_OUT_ROWS = 2**28  # a range takes no memory, but its rows as an array do


class _NotNative(Exception):
    pass


class _Flat(NamedTuple):
    structure: Structure
    columns: list[Column]
    rows: int


def stock_class(dataset: object) -> type | None:
    """Which of the known classes reads this dataset's rows, unless a subclass has changed that."""
    base = next((base for base in _CLASSES if isinstance(dataset, base)), None)
    if base is None or isinstance(dataset, data.IterableDataset) or "__getitems__" in vars(dataset):
        return None
    return None if overrides(dataset, base, *ROW_READERS) else base


def _is_row_number(index: object) -> bool:
    """A bool, or a tensor with dimensions or of bytes, is not: it adds a dimension to the row."""
    if isinstance(index, torch.Tensor):
        return index.ndim == 0 and index.dtype in (torch.int32, torch.int64)
    return type(index) is int or isinstance(index, np.integer)


def as_rows(indices: Any) -> Array | None:
    """A new int64 array of indices, or None unless each names one row."""
    if isinstance(indices, torch.Tensor):
        if indices.dtype not in (torch.int32, torch.int64):
            return None
        indices = indices.to("cpu", copy=True).numpy()  # numpy() would fix the original's size
    if isinstance(indices, np.ndarray):
        is_rows = indices.ndim == 1 and indices.dtype.kind in "iu"
        return indices.astype(np.int64) if is_rows else None
    if isinstance(indices, range) and len(indices) <= _MAX_SPELLED_OUT_ROWS:
        return np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)
    if not isinstance(indices, (list, tuple)) or (indices and not _is_row_number(indices[0])):
        return None
    try:
        return np.frombuffer(array.array("q", indices), np.int64)
    except (TypeError, OverflowError):
        return None


def _is_plain(part: Any) -> bool:
    if type(part) in (np.ndarray, np.memmap):
        try:
            torch_dtype_name(part)
        except TypeError:
            return False
        return bool(part.ndim)
    if type(part) is not torch.Tensor or part.layout != torch.strided:
        return False
    is_special = part.requires_grad or part.is_nested or part.is_quantized or part.is_meta
    return not is_special and part.ndim > 0


def _row_kind(part: Any) -> object:
    """What the parts of one column must agree in."""
    if isinstance(part, np.ndarray):
        return part.dtype.name, part.shape[1:], "cpu", False
    is_lazy = part.is_conj() or part.is_neg()
    return str(part.dtype).removeprefix("torch."), tuple(part.shape[1:]), str(part.device), is_lazy


def _children(dataset: Any, base: type | None) -> Sequence[Any]:
    if base is TensorDataset:
        dataset._require_open()
        return [c.torch().detach() if isinstance(c, Tensor) else c for c in dataset._columns]
    if base is data.Subset:
        return [dataset.dataset]
    children = dataset.tensors if base is data.TensorDataset else dataset.datasets
    return list(children.values() if isinstance(children, dict) else children)


def _names(dataset: Any, base: type | None) -> list[Hashable] | None:
    if base is data.StackDataset and isinstance(dataset.datasets, dict):
        return list(dataset.datasets)
    return dataset._names if base is TensorDataset else None


def _renumbered(structure: Structure, first: int) -> Structure:
    if isinstance(structure, int):
        return first + structure
    if isinstance(structure, list):
        return [_renumbered(field, first) for field in structure]
    return {name: _renumbered(field, first) for name, field in structure.items()}


def _side_by_side(fields: list[_Flat], names: list[Hashable] | None, rows: int) -> _Flat:
    if not fields or any(field.rows != rows for field in fields):
        raise _NotNative
    structures, columns = [], list[Column]()
    for field in fields:
        structures.append(_renumbered(field.structure, len(columns)))
        columns += field.columns
    return _Flat(dict(zip(names, structures, strict=True)) if names else structures, columns, rows)


def _picked(whole: _Flat, indices: Any) -> _Flat:
    rows = as_rows(indices)
    if rows is None or (rows.size and not -whole.rows <= rows.min() <= rows.max() < whole.rows):
        raise _NotNative
    rows[rows < 0] += whole.rows
    routes = {id(route): route for _, route in whole.columns}
    picked = {key: rows if route is None else route[rows] for key, route in routes.items()}
    columns = [Column(parts, picked[id(route)]) for parts, route in whole.columns]
    return _Flat(whole.structure, columns, len(rows))


def _joined_route(pieces: Sequence[Column]) -> Array | None:
    if all(route is None for _, route in pieces):
        return None
    routes, first = [], 0
    for parts, route in pieces:
        rows = sum(map(len, parts))
        if route is None and rows > _MAX_SPELLED_OUT_ROWS:
            raise _NotNative
        routes.append(first + (np.arange(rows) if route is None else route))
        first += rows
    return np.concatenate(routes, dtype=np.int64)


def _end_to_end(pieces: list[_Flat], cumulative_sizes: Sequence[int]) -> _Flat:
    if np.cumsum([piece.rows for piece in pieces]).tolist() != list(cumulative_sizes):
        raise _NotNative
    # As text, so that the order of a dict's keys counts.
    if len({repr(piece.structure) for piece in pieces}) != 1:
        raise _NotNative
    routes: dict[object, Array | None] = {}
    columns = []
    for column_pieces in zip(*(piece.columns for piece in pieces), strict=True):
        parts = tuple(part for piece in column_pieces for part in piece.parts)
        if len(set(map(_row_kind, parts))) > 1:
            raise _NotNative
        key = tuple((id(route), sum(map(len, arrays))) for arrays, route in column_pieces)
        if key not in routes:
            routes[key] = _joined_route(column_pieces)
        columns.append(Column(parts, routes[key]))
    return _Flat(pieces[0].structure, columns, cumulative_sizes[-1])


def _flattened(dataset: Any) -> _Flat:
    if (base := stock_class(dataset)) is None:
        if is_frame(dataset):
            raise TypeError(
                f"a {type(dataset).__name__} gives columns, not rows: wrap it in "
                f"torchshim.TensorDataset.from_table before splitting or joining it"
            )
        if not _is_plain(dataset):
            raise _NotNative
        return _Flat(0, [Column((dataset,))], len(dataset))
    children = list(map(_flattened, _children(dataset, base)))
    if base is data.Subset:
        return _picked(children[0], dataset.indices)
    if base is data.ConcatDataset:
        return _end_to_end(children, dataset.cumulative_sizes)
    return _side_by_side(children, _names(dataset, base), len(dataset) if children else 0)


def _facts(dataset: Any) -> Iterator[object]:
    """All that `_flattened` reads, in values that are quick to compare."""
    base = stock_class(dataset)
    yield id(dataset), base
    if base is TensorDataset:
        yield dataset.closed
    elif base is not None:
        yield _names(dataset, base)
        if base is data.ConcatDataset:
            yield dataset.cumulative_sizes
        if base is data.Subset:
            indices = dataset.indices
            if isinstance(indices, (list, tuple, range)) and type(next(iter(indices), 0)) is int:
                yield indices
            else:
                yield None if (rows := as_rows(indices)) is None else rows.tobytes()
        for child in _children(dataset, base):
            yield from _facts(child)
    elif _is_plain(dataset):
        yield dataset.shape, dataset.dtype
        is_numpy = isinstance(dataset, np.ndarray)
        yield dataset.strides if is_numpy else (dataset.data_ptr(), dataset.stride())


def _built(structure: Structure, tensors: Sequence[Any]) -> Any:
    if isinstance(structure, int):
        return tensors[structure]
    if isinstance(structure, list):
        return [_built(field, tensors) for field in structure]
    return {name: _built(field, tensors) for name, field in structure.items()}


def _builder(structure: Structure) -> Callable[[Sequence[Any]], Any]:
    """The two flat cases would otherwise take longer than gathering a small batch."""
    if isinstance(structure, list) and structure == list(range(len(structure))):
        return list
    if isinstance(structure, dict) and list(structure.values()) == list(range(len(structure))):
        return lambda tensors: dict(zip(structure, tensors, strict=True))
    return functools.partial(_built, structure)


class Nest:
    """A dataset as it was when this was made. Without `columns`, it cannot be gathered in C++."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._facts = [fact.copy() if type(fact) is list else fact for fact in _facts(dataset)]
        try:
            flat = _flattened(dataset) if collates_tensors_as_usual() else _Flat([], [], 0)
        except _NotNative:
            flat = _Flat([], [], 0)
        self.columns, self.rows = flat.columns, flat.rows
        self.build = _builder(flat.structure)  # from one tensor for each column to a batch

    def is_current(self) -> bool:
        """Whether the dataset still has the same arrays and indices."""
        return list(_facts(self._dataset)) == self._facts

    def to_native(self, fix_sizes: bool) -> NativeColumns:
        return NativeColumns(self.columns, self.rows, fix_sizes)
