"""Turns the columns of a dict, pandas frame or Arrow table into arrays, uncopied if possible."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from torchshim._common.argument_checks import is_from
from torchshim.tensor import is_array, is_numpy

_NUMBERS = "biufc"


def _not_numbers(what: object) -> TypeError:
    return TypeError(f"holds {what}, which no tensor can: encode it as numbers, or leave it out")


def _nulls(count: int) -> ValueError:
    return ValueError(f"has {count:,} null value{'s' * (count != 1)}: fill them or drop the rows")


def _ragged() -> ValueError:
    return ValueError("has rows of different shapes: pad them to one")


def _from_cells(cells: list[Any]) -> Any:
    """A column of Python objects: numbers, or lists or arrays of them."""
    try:
        array = np.array(cells)
    except ValueError:
        nulls = sum(cell is None for cell in cells)
        raise (_nulls(nulls) if nulls else _ragged()) from None
    if array.dtype.kind == "f" and cells and all(type(cell) is int for cell in cells):
        raise ValueError("has integers too large for int64: pass an array of the dtype you mean")
    if array.dtype.kind == "O":
        if nulls := sum(cell is None for cell in array.flat):
            raise _nulls(nulls)
        others = (cell for cell in array.flat if not isinstance(cell, (int, float)))
        raise _not_numbers(f"values of type {type(next(others, array.flat[0])).__name__}")
    return _from_numpy(array)


def _from_numpy(array: Any) -> Any:
    if np.ma.is_masked(array):
        raise _nulls(int(array.mask.sum()))
    if array.dtype.kind == "O" and array.ndim:
        return _from_cells(array.tolist())
    if array.dtype.kind not in _NUMBERS:
        raise _not_numbers("strings" if array.dtype.kind in "SUT" else array.dtype)
    return np.asarray(array)


def numbers_in_arrow(array: Any) -> Any:
    """Raises ValueError for nulls and for lists of different lengths."""
    import pyarrow as pa

    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if array.null_count:
        raise _nulls(array.null_count)
    kind = array.type
    if isinstance(kind, pa.FixedShapeTensorType):
        # Only to check: the conversion would turn nulls into numbers.
        numbers_in_arrow(array.storage)
        return array.to_numpy_ndarray()
    if isinstance(kind, pa.ExtensionType):
        return numbers_in_arrow(array.storage)
    if pa.types.is_dictionary(kind):
        return numbers_in_arrow(array.dictionary_decode())
    if isinstance(kind, (pa.ListType, pa.LargeListType, pa.FixedSizeListType)):
        lengths = np.unique(array.value_lengths().to_numpy())
        if len(lengths) > 1:
            raise _ragged()
        values = numbers_in_arrow(array.flatten())
        return values.reshape(len(array), lengths.sum(), *values.shape[1:])
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return array.to_numpy(zero_copy_only=False)
    raise _not_numbers("strings" if "string" in str(kind) else f"values of type {kind}")


def _from_pandas(series: Any) -> Any:
    if is_from("pandas", "ArrowDtype", series.dtype):
        return numbers_in_arrow(series.array.__arrow_array__())
    if nulls := int(series.isna().sum()):  # to pandas, NaN is a null too
        raise _nulls(nulls)
    if series.dtype.kind in "mM":
        raise _not_numbers(f"values of type {series.dtype}")
    return _from_numpy(series.to_numpy(getattr(series.dtype, "numpy_dtype", None)))


def _as_array(column: Any) -> Any:
    if is_numpy(column):
        return _from_numpy(column)
    if is_array(column):
        return column
    if is_from("pandas", "Series", column):
        return _from_pandas(column)
    if is_from("pyarrow", "Array", column) or is_from("pyarrow", "ChunkedArray", column):
        return numbers_in_arrow(column)
    if isinstance(column, (list, tuple, range)):
        return _from_cells(list(column))
    advice = ": call its to_numpy()" if hasattr(column, "to_numpy") else ""
    raise TypeError(f"must be an array or a list, not {type(column).__name__}{advice}")


def columns_of(table: Any) -> dict[Hashable, Any]:
    if isinstance(table, Mapping) or is_from("pandas", "DataFrame", table):
        named = table.items()
    else:
        named = zip(table.schema.names, table.columns, strict=True)
    columns: dict[Hashable, Any] = {}
    for name, column in named:
        if name in columns:
            raise ValueError(f"the table has two columns named {name!r}")
        try:
            columns[name] = _as_array(column)
        except (TypeError, RuntimeError) as error:
            raise TypeError(f"column {name!r} {error}") from None
        except ValueError as error:
            raise ValueError(f"column {name!r} {error}") from None
    return columns
