"""Rows, windows and cells of pandas frames and series.

pandas itself is run on the first row, which gives the result's type and dtype, and on a series of
column numbers, which gives its columns. The values are then gathered from the frame's own arrays.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from torchshim._common.numpy_arrays import Array
from torchshim.data.columns import Column
from torchshim.data.dataset_snapshot import DatasetSnapshot, NoSnapshot
from torchshim.data.program import Source
from torchshim.data.refusal import NotNative
from torchshim.data.translation import arithmetic
from torchshim.data.translation.casts import cast, cast_exactly
from torchshim.data.translation.indexing import Span, rows_of, span_of_key, spelled_out
from torchshim.data.translation.items import Item
from torchshim.data.translation.nodes import (
    ColumnSource,
    Node,
    by_numpy,
    by_torch,
    in_range,
    regrouped,
    reshaped,
)
from torchshim.data.translation.shapes import join_flat, rearranged
from torchshim.data.translation.trace import Trace
from torchshim.data.translation.values import Varying, dtype_of, is_integer, shape_of, varies
from torchshim.data.views import view_of

TO_ARRAYS = "Store `frame[columns].to_numpy()` in __init__, and index that."
_ALL = slice(None)


def is_pandas(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and type(value) in (pandas.DataFrame, pandas.Series)


class _Frame:
    """A frame's column arrays, through pandas' internals, as the public ways may copy them."""

    def __init__(self, trace: Trace, frame: Any) -> None:
        self.trace, self.index = trace, trace.guards.attribute(frame, "index")
        if frame.ndim == 2:
            trace.guards.attribute(frame, "columns")
        blocks = trace.guards.attribute(trace.guards.attribute(frame, "_mgr"), "blocks")
        self._places = {0: (blocks[0], 0)}
        for block in blocks if frame.ndim == 2 else ():
            self._places |= {c: (block, i) for i, c in enumerate(block.mgr_locs.as_array.tolist())}

    def place(self, column: int) -> tuple[Any, int]:
        """The array of the block that holds a column, and the column's position in that array."""
        block, number = self._places[column]
        return self.trace.guards.attribute(block, "values"), number

    def values(self, column: int) -> Any:
        values, number = self.place(column)
        return values[number] if values.ndim == 2 else values


@dataclasses.dataclass(frozen=True)
class Selection:
    noun = "part of a frame"

    frame: _Frame
    example: Any  # a frame, a series or an array, with one row of those that are selected
    columns: int | tuple[int, ...]
    rows: Span | None = None  # None for all
    dtypes: tuple[Any, ...] = ()  # the dtypes that pandas has converted the values to, in order

    @property
    def has_rows(self) -> bool:
        return self.rows is None or self.rows.length is not None

    def numbered(self) -> Any:
        """Column numbers, under the labels that the selection has for them."""
        if isinstance(self.example, np.ndarray):
            return np.array(self.columns)
        labels = self.example.columns if self.has_rows else self.example.index
        return sys.modules["pandas"].Series(self.columns, labels)

    def then(self, example: Any, columns: Any = None, rows: Span | None = None) -> Any:
        columns = np.asarray(self.columns if columns is None else columns).tolist()
        dtype = getattr(example, "dtype", None)
        selection = Selection(
            self.frame,
            example,
            tuple(columns) if isinstance(columns, list) else columns,
            rows or self.rows,
            self.dtypes if dtype is None else (*self.dtypes, dtype),
        )
        is_cell = not selection.has_rows and isinstance(selection.columns, int)
        is_numbers = isinstance(example, np.ndarray) and example.dtype != object
        return _gathered(selection) if is_cell or (is_numbers and selection.rows) else selection


class Indexer(NamedTuple):
    selection: Selection
    name: str  # "iloc", "loc", "iat" or "at"


def selection_of(trace: Trace, frame: Any) -> Selection:
    columns = tuple(range(frame.shape[1])) if frame.ndim == 2 else 0
    return Selection(_Frame(trace, frame), frame.iloc[:1], columns)


class ObjectColumn(Source):
    """Reads strings or other objects from a NumPy or pandas array."""

    def __init__(self, values: Any) -> None:
        self._values = values

    def __call__(self, *arguments: Any) -> Any:
        taken = self._values.take(arguments[0])
        return list(taken) if isinstance(taken, np.ndarray) else taken.tolist()

    def copied(self, snapshot: DatasetSnapshot) -> ObjectColumn:
        snapshot.list_bytes += 8 * len(self._values)
        if not snapshot.is_measuring and set(map(type, self._values.tolist())) != {str}:
            raise NoSnapshot("a column holds Python objects that may change")
        return self if snapshot.is_measuring else ObjectColumn(self._values.copy())


def _of_columns(selection: Selection, span: Span, columns: list[int]) -> Node:
    """Columns of one dtype, side by side."""
    frame, size = selection.frame, len(selection.frame.index)
    arrays, numbers = zip(*map(frame.place, columns), strict=True)
    steps = set(np.diff(numbers).tolist()) or {0}
    if len(set(map(id, arrays))) == 1 and len(steps) == 1:
        first = frame.values(columns[0])
        shape, strides = [size - span.reach], [first.strides[0]]
        if span.length is not None:
            shape, strides = [*shape, span.length], [*strides, strides[0] * span.step]
        if isinstance(selection.columns, tuple):
            shape, strides = [*shape, len(columns)], [*strides, steps.pop() * arrays[0].strides[0]]
        return rows_of(frame.trace, view_of(first, shape, strides), span)
    index = by_numpy(
        spelled_out, in_range(span.places(), 0, size - 1), np.arange(len(columns)) * size
    )
    flat = by_torch(ColumnSource(Column(tuple(map(frame.values, columns)))), index)
    return regrouped(flat, (*(span.length,) * bool(span.length), len(columns)))  # type: ignore[arg-type]


def _converted(node: Node, source: torch.dtype, dtypes: tuple[Any, ...]) -> Node:
    is_object = False
    for dtype in dtypes:
        if not isinstance(dtype, np.dtype):
            raise NotNative(f"it converts to pandas' {dtype}", TO_ARRAYS)
        if dtype.kind != "O":
            target = dtype_of(np.empty(0, dtype))
            node, source = (cast_exactly if is_object else cast)(node, source, target, True), target
        is_object = dtype.kind == "O"
    return node


def _gathered(selection: Selection) -> Varying:
    frame, span, example = selection.frame, selection.rows, selection.example
    assert span is not None
    span.require_within(frame.trace, len(frame.index))
    columns = (
        list(selection.columns) if isinstance(selection.columns, tuple) else [selection.columns]
    )
    groups: dict[Any, list[int]] = {}
    for place, column in enumerate(columns):
        groups.setdefault(frame.place(column)[0].dtype, []).append(place)
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in groups):
        is_as_stored = all(
            str(dtype) in ("object", "str", "string") for dtype in (*groups, *selection.dtypes)
        )
        if isinstance(selection.columns, tuple) or selection.has_rows or not is_as_stored:
            raise NotNative("it reads a column of objects, categories or dates", TO_ARRAYS)
        rows = in_range(span.start, 0, len(frame.index) - 1)
        return Item(frame.trace, example, by_numpy(ObjectColumn(frame.values(columns[0])), rows))
    dtypes, nodes = (*selection.dtypes, np.asarray(example).dtype), []
    if type(example) in (int, float, bool) and dtypes[:-1] and dtypes[-2].kind == "O":
        dtypes = (*dtypes[:-2], dtypes[-1])
    for dtype, places in groups.items():
        node = _of_columns(selection, span, [columns[place] for place in places])
        nodes.append(_converted(node, dtype_of(np.empty(0, dtype)), dtypes))
    if span.length is not None:
        example = np.repeat(example, span.length, 0)
    if len(nodes) == 1:
        return Varying(example, nodes[0])
    # The joined row holds the dtype groups one after another. `order` restores the column order.
    lines, order = span.length or 1, np.empty(shape_of(example), np.int64)
    firsts = itertools.accumulate((lines * len(each) for each in groups.values()), initial=0)
    for places, first in zip(groups.values(), firsts, strict=False):
        order[..., places] = first + np.arange(lines * len(places)).reshape(*order.shape[:-1], -1)
    whole = Varying(example.ravel(), join_flat(nodes, (order.size,)))
    return Varying(
        example, reshaped(rearranged(operator.itemgetter(order), whole).node, order.shape)
    )


def _positions(index: Any, labels: Array) -> Array:
    positions: Array = index.get_indexer(labels)
    return positions


def _span_of_label(frame: _Frame, label: Any) -> Span:
    index, trace = frame.index, frame.trace
    if isinstance(label, slice):
        is_counting = isinstance(index, sys.modules["pandas"].RangeIndex) and index.step == 1
        if not (is_counting and index.start == 0 and isinstance(label.stop, Varying)):
            raise NotNative("it takes a window of a frame by its labels", "Use `iloc`.")
        stop = arithmetic.binary(trace, operator.add, label.stop, 1)  # which `loc` includes
        return span_of_key(trace, slice(label.start, stop, label.step))
    is_number = isinstance(label, Varying) and not torch.is_tensor(label.example)
    if not (is_number and is_integer(label.example) and index.dtype == np.int64):
        raise NotNative("it finds rows by labels that are not whole numbers", "Use `iloc`.")
    if isinstance(index, sys.modules["pandas"].RangeIndex) and index.step == 1:
        moved = arithmetic.binary(trace, operator.sub, label, index.start) if index.start else label
        return span_of_key(trace, moved)
    if not index.is_unique:
        raise NotNative("it finds rows by labels that are not unique", "Use `iloc`.")
    span = span_of_key(trace, label)
    return Span(
        by_numpy(functools.partial(_positions, index), span.start), index.get_loc(span.first), None
    )


def _indexed(selection: Selection, name: str | None, key: Any) -> Any:
    """Indexes a selection through the indexer `name`, such as "iloc", or directly if it is None."""
    trace, example = selection.frame.trace, selection.example

    def at(owner: Any, key: Any, name: str | None = name) -> Any:
        return owner[key] if name is None else getattr(owner, name)[key]

    if not selection.has_rows:
        key = trace.constant(key)
        return selection.then(at(example, key), at(selection.numbered(), key))
    row, *others = key if type(key) is tuple else (key,)
    others, span = list(map(trace.constant, others)), None
    if varies(row) and selection.rows is None:
        is_by_label = name in ("loc", "at")
        span = _span_of_label(selection.frame, row) if is_by_label else span_of_key(trace, row)
        if span.length is None and torch.is_tensor(row.example):
            raise NotNative("it indexes a frame with a tensor", "Convert it with `int`.")
        row = _ALL if span.length else example.index[0] if is_by_label else 0
    elif selection.rows is not None and name in ("iloc", "iat", None):
        selection.rows.require_within(trace, len(selection.frame.index))
        if selection.rows.affine is None:
            in_range(selection.rows.start, 0, len(selection.frame.index) - 1 - selection.rows.reach)
        span = selection.rows.part(trace.constant(row))
        row = _ALL if span.length else 0
    elif not (isinstance(row, slice) and row == _ALL):
        raise NotNative("it picks rows of a frame in two steps, or fixed ones", TO_ARRAYS)
    columns = at(selection.numbered(), *others) if others else None
    return selection.then(at(example, (row, *others) if others else row), columns, span)


def subscript(owner: Selection | Indexer, key: Any) -> Any:
    if isinstance(owner, Indexer):
        return _indexed(*owner, key)
    if isinstance(owner.example, np.ndarray):
        return _indexed(owner, None, key)
    if varies(key):
        if not (isinstance(key, slice) or isinstance(owner.columns, int)):
            raise NotNative("it picks a column that depends on the row", TO_ARRAYS)
        if isinstance(key, slice) and owner.frame.index.dtype.kind == "f":
            raise NotNative("it slices a frame with an index of floats", "Use `iloc`.")
        return _indexed(owner, "iloc" if isinstance(key, slice) else "loc", key)
    key = owner.frame.trace.constant(key)
    is_of_rows = isinstance(key, slice) or isinstance(owner.columns, int)
    if owner.has_rows and (is_of_rows or np.asarray(key).dtype == bool):
        raise NotNative("it picks rows of a frame in two steps, or fixed ones", TO_ARRAYS)
    return owner.then(owner.example[key], owner.numbered()[key])


def _drop(selection: Selection, *given: Any, **named: Any) -> Any:
    example = selection.example.drop(*given, **named)
    if not isinstance(selection.columns, tuple) or example is None or not example.size:
        raise NotNative("it drops rows of a frame", TO_ARRAYS)
    if selection.has_rows and not ("columns" in named or named.get("axis") in (1, "columns")):
        raise NotNative("it drops rows of a frame", TO_ARRAYS)
    if not example.axes[-1].is_unique:
        raise NotNative("two columns have the same name", "Rename one.")
    return selection.then(example, selection.numbered()[example.axes[-1]])


def _check_all_columns(selection: Selection, converted: Any) -> None:
    """Checks the conversion of every column, since it may fail for one that is later dropped."""
    before, after = (np.asarray(each).dtype for each in (selection.example, converted))
    if before != after and (after.kind != "f" or before.kind not in "biuf"):
        if selection.rows is None:
            raise NotNative("it converts a whole frame for each row", TO_ARRAYS)
        selection.then(np.asarray(converted))


def converted(convert: Callable[[Any], Any], selection: Selection) -> Any:
    """Applies a function that only changes the dtype, or makes an array, to a selection."""
    example = convert(selection.example)
    if not (is_pandas(example) or isinstance(example, np.ndarray)):
        raise NotNative("it converts a part of a frame to something other than an array")
    if is_pandas(example) or selection.rows is None:
        _check_all_columns(selection, example)
    if example.shape != selection.example.shape:
        raise NotNative("it reshapes a part of a frame", TO_ARRAYS)
    if is_pandas(example) and example.ndim == 2 and example is not selection.example:
        if len(dtypes := set(example.dtypes)) > 1:
            raise NotNative("it converts some columns of a frame", TO_ARRAYS)
        selection = dataclasses.replace(selection, dtypes=(*selection.dtypes, *dtypes))
    return selection.then(example)


def attribute(selection: Selection, name: str) -> Any:
    example = selection.example
    if name == "shape":
        count = len(selection.frame.index) if selection.rows is None else selection.rows.length
        return (count, *example.shape[1:]) if selection.has_rows else example.shape
    if is_pandas(example):
        if name in ("iloc", "loc", "iat", "at"):
            return Indexer(selection, name)
        if name == "values":
            return selection.then(example.values)
        if name == "columns" and example.ndim == 2:
            return example.columns
        if name == "index" and selection.rows is None:
            return selection.frame.index
        if name == "dtype" and example.ndim == 1:
            return example.dtype
        if isinstance(selection.columns, tuple) and not hasattr(type(example), name):
            return subscript(selection, name)
    return None


def call_method(selection: Selection, name: str, given: list[Any], named: dict[str, Any]) -> Any:
    trace = selection.frame.trace
    given, named = trace.constant(trace.own(given)), trace.constant(trace.own(named))
    if name == "drop" and not named.get("inplace"):
        return _drop(selection, *given, **named)
    if name == "copy":
        return selection
    if name in ("astype", "to_numpy") and "na_value" not in named and len(given) < 3:
        return converted(operator.methodcaller(name, *given, **named), selection)
    raise NotNative(f"it calls pandas' {name}", TO_ARRAYS)
