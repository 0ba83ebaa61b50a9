"""The rows of a Hugging Face `Dataset`, read from its Arrow table."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np
import torch

from torchshim._common.numpy_arrays import Array
from torchshim.data.columns import Column, ColumnReader
from torchshim.data.refusal import NotNative, name_of
from torchshim.data.tables import numbers_in_arrow
from torchshim.data.translation.casts import cast, is_whole
from torchshim.data.translation.indexing import span_of_key
from torchshim.data.translation.items import Item
from torchshim.data.translation.library_code import require_stock
from torchshim.data.translation.nodes import Node, as_numpy, by_numpy, by_torch, checked, in_range
from torchshim.data.translation.trace import Trace
from torchshim.data.translation.values import Varying, dtype_of, is_integer, shape_of

_METHODS = "__getitem__", "__getitems__", "_getitem", "__len__"
_PLAIN_FEATURES = {"Value", "ClassLabel", "Array2D", "Array3D", "Array4D", "Array5D"}
_FIRST_ROWS = 24
_LEAVE_OUT = "Leave it out with `with_format(columns=...)` or `remove_columns`."


class _Numbers:
    """Gathers from a column of numbers or of equally long lists. Arrow's memory never changes."""

    def __init__(self, column: Any, shape: tuple[int, ...], name: str) -> None:
        self._column, self._shape, self._name = column, shape, name
        # Opening the whole column would slow down making the loader, so the first few rows, which
        # the trial reads, are sliced one by one.
        self._rows_to_slice = _FIRST_ROWS

    def _reader_of(self, chunks: list[Any]) -> ColumnReader:
        try:
            parts = tuple(numbers_in_arrow(chunk) for chunk in chunks if len(chunk))
        except ValueError as error:
            raise ValueError(f"the column {self._name!r} {error}") from None
        if any(part.shape[1:] != self._shape for part in parts):
            raise ValueError(f"the column {self._name!r} has rows of different shapes")
        return ColumnReader([Column(parts)], sum(map(len, parts)))

    @functools.cached_property
    def _whole(self) -> ColumnReader | None:
        """A reader of the whole column, or None if it has nulls or ragged rows.

        Such rows may be stored though never read, after a `filter`.
        """
        try:
            return self._reader_of(self._column.chunks)
        except ValueError:
            return None

    def __call__(self, rows: Array) -> Any:
        self._rows_to_slice -= len(rows)
        if self._rows_to_slice < 0 and self._whole is not None:
            return self._whole.read(rows.tobytes())[0]
        slices = [self._column.slice(row, 1).chunks[-1] for row in rows.tolist()]
        reader = self._reader_of([sys.modules["pyarrow"].concat_arrays(slices)])
        return reader.read(np.arange(len(rows)).tobytes())[0]


class _Rows:
    """Finds rows in a column's chunks, each of which is opened when it is first needed."""

    def __init__(self, column: Any) -> None:
        self._column = column
        self._starts = np.cumsum([0, *map(len, column.iterchunks())])
        self._opened: list[Any] = [None] * column.num_chunks

    def _places(self, rows: Array) -> zip[tuple[int, int]]:
        chunks = self._starts[1:].searchsorted(rows, "right")
        return zip(chunks.tolist(), (rows - self._starts[chunks]).tolist(), strict=True)

    def _open(self, number: int) -> tuple[Any, Array]:
        chunk = self._column.chunk(number)
        self._opened[number] = memoryview(chunk.offsets.to_numpy()), numbers_in_arrow(chunk.values)
        return self._opened[number]  # type: ignore[no-any-return]

    def lists(self, rows: Array) -> list[Array]:
        found = []
        for number, row in self._places(rows):
            offsets, values = self._opened[number] or self._open(number)
            found.append(values[offsets[row] : offsets[row + 1]])
        return found

    def strings(self, rows: Array) -> list[Any]:
        return [self._column.chunk(number)[row].as_py() for number, row in self._places(rows)]


def _stored(column: Any) -> tuple[Any, int]:
    """The Arrow type of the column's elements, and how deeply they are nested in lists."""
    kind, depth = getattr(column.type, "storage_type", column.type), 0
    while hasattr(kind, "value_field"):
        kind, depth = kind.value_type, depth + 1
    return kind, depth


class ArrowField(Varying):
    def __init__(self, example: Any, column: Any, index: Node, name: str) -> None:
        super().__init__(example, None)
        self._column, self._index, self._name = column, index, name

    def _read(self) -> Node:
        stored = dtype_of(np.empty(0, _stored(self._column)[0].to_pandas_dtype()))
        node: Node = by_torch(
            _Numbers(self._column, shape_of(self.example), self._name), self._index
        )
        node.is_constant = True
        node = checked(node) if shape_of(self.example) or self._column.null_count else node
        return cast(node, stored, dtype_of(self.example))

    def lists(self) -> Node | None:
        if not is_whole(dtype_of(self.example)) or len(shape_of(self.example)) != 1:
            return None
        if not hasattr(self._column.type, "list_size") and _stored(self._column)[1] == 1:
            return by_numpy(_Rows(self._column).lists, self._index)
        return by_numpy(list, as_numpy(self.node))


def _is_plain(feature: Any) -> bool:
    inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)
    return type(feature).__name__ in _PLAIN_FEATURES if inner is None else _is_plain(inner)


def length_of(trace: Trace, dataset: Any) -> int:
    require_stock(trace.guards, dataset, "datasets", *_METHODS)
    for name in ("_data", "_indices"):
        trace.guards.attribute(dataset, name)
    return len(dataset)


def _names(trace: Trace, dataset: Any) -> list[str]:
    setting = functools.partial(trace.guards.attribute, dataset)
    if setting("_format_type") not in (None, "torch"):
        cause = f"the Dataset has the format {dataset._format_type!r}"
        raise NotNative(cause, "Apply any transform with `map`, and call `with_format('torch')`.")
    for option, value in (trace.members(setting("_format_kwargs") or ()) or {}).items():
        if (option, str(value)) != ("device", "cpu"):
            raise NotNative(f"the Dataset's format has the option `{option}`", "Drop it.")
    trace.guards.same(bool, setting("_format_kwargs"))
    wanted = trace.constant(setting("_format_columns"))
    names = [name for name in dataset.column_names if wanted is None or name in wanted]
    if setting("_output_all_columns") and len(names) < len(dataset.column_names):
        raise NotNative("the Dataset gives columns in two formats", "Drop `output_all_columns`.")
    features = trace.guards.attribute(setting("_info"), "features")
    for name in names:
        if not _is_plain(feature := trace.guards.same(dict.get, features, name)):
            raise NotNative(f"the column {name!r} holds {name_of(feature)} values", _LEAVE_OUT)
    return names


def row_of(trace: Trace, dataset: Any, key: Any) -> dict[str, Varying]:
    if not (isinstance(key, Varying) and is_integer(key.example)) or torch.is_tensor(key.example):
        raise NotNative(
            "it reads a whole column or a slice of a Dataset", "Read one row by an int."
        )
    size, names, span = length_of(trace, dataset), _names(trace, dataset), span_of_key(trace, key)
    span.require_within(trace, size)
    index = span.start if span.affine else in_range(span.start, 0, size - 1)
    if dataset._indices is not None:
        positions = by_torch(_Numbers(dataset._indices.column(0), (), "indices"), index)
        index = by_numpy(np.ndarray.astype, as_numpy(positions), np.int64)
    types, example = sys.modules["pyarrow"].types, dataset[span.first]
    row: dict[str, Varying] = {}
    for name in names:
        column = dataset.data.column(name)
        kind, depth = _stored(column)
        is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
        if is_number and not types.is_uint64(kind):
            row[name] = ArrowField(example[name], column, index, name)
        elif type(example[name]) is str and not depth:
            row[name] = Item(trace, example[name], by_numpy(_Rows(column).strings, index))
        else:
            raise NotNative(f"the column {name!r} holds {column.type} values", _LEAVE_OUT)
    return trace.own(row)
