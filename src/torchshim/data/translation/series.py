"""Translates arithmetic, `tolist` and loops on pandas rows and columns."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from torchshim.data.refusal import NotNative
from torchshim.data.translation import arithmetic, casts, dataframes
from torchshim.data.translation.dataframes import TO_ARRAYS, Indexer, Selection
from torchshim.data.translation.items import MAX_UNROLLED
from torchshim.data.translation.trace import Trace
from torchshim.data.translation.values import Varying

_ARITHMETIC = operator.add, operator.sub, operator.mul, operator.truediv


class ComputedRow(NamedTuple):
    """A series that was computed from a row of a frame."""

    values: Varying
    labels: Any


def values_of(selection: Selection) -> Varying:
    values = dataframes.converted(np.asarray, selection)
    if not isinstance(values, Varying):
        raise NotNative("it uses a whole column, or a row that is not all numbers", TO_ARRAYS)
    return values


def _operand(trace: Trace, value: Any) -> tuple[Any, Any]:
    """Its numbers, and its labels if it has any."""
    if isinstance(value, ComputedRow):
        return value.values, value.labels
    if isinstance(value, Selection) and dataframes.is_pandas(value.example) and not value.has_rows:
        return values_of(value), value.example.index
    if dataframes.is_pandas(value) and value.ndim == 1 and isinstance(value.dtype, np.dtype):
        whole = dataframes.selection_of(trace, value).frame
        return trace.constant(whole.values(0)), whole.index
    if type(value) not in (int, float, np.ndarray):
        raise NotNative("it computes with a frame or a whole column", TO_ARRAYS)
    return value, None


def binary(trace: Trace, apply: Any, left: Any, right: Any) -> ComputedRow:
    (first, labels), (second, others) = _operand(trace, left), _operand(trace, right)
    are_aligned = labels is None or others is None or labels.equals(others)
    result = arithmetic.binary(trace, apply, first, second)
    if not (are_aligned and apply in _ARITHMETIC and isinstance(result, Varying)):
        raise NotNative("it computes with series whose labels differ", TO_ARRAYS)
    return ComputedRow(result, others if labels is None else labels)


def cells_of(selection: Selection) -> list[Any]:
    """The items of a loop over a row: Python numbers, unless the row's dtype is `object`."""
    if selection.has_rows or not dataframes.is_pandas(selection.example):
        raise NotNative("it loops over a frame or a column", TO_ARRAYS)
    if len(selection.example) > MAX_UNROLLED:
        raise NotNative("it loops over the many numbers of a row", "Use `.values`.")
    cells = [
        dataframes.subscript(Indexer(selection, "iloc"), i) for i in range(len(selection.example))
    ]
    is_objects = selection.example.dtype == object
    return cells if is_objects else [casts.converted(np.generic.item, cell) for cell in cells]


def as_list(trace: Trace, selection: Selection) -> Any:
    if selection.example.dtype == object:
        return trace.own(cells_of(selection))
    return casts.converted(np.ndarray.tolist, values_of(selection))
