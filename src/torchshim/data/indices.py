"""Lists, arrays and tensors of row numbers."""

from __future__ import annotations

import array
import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from torchshim._common.numpy_arrays import Array
from torchshim._common.torch_internals import is_torch
from torchshim._native import _bridge

MAX_SPELLED_OUT_ROWS = 2**28  # a range takes no memory, but its rows as an array do


def is_row_number(index: Any) -> bool:
    """Whether an index picks one row. Bools, and uint8 or non-scalar tensors, add a dimension."""
    if type(index) is int or isinstance(index, np.integer):
        return True
    return is_torch(index) and index.ndim == 0 and _holds_row_numbers(index)


def _holds_row_numbers(tensor: Any) -> bool:
    return str(tensor.dtype) in ("torch.int32", "torch.int64")


def as_rows(indices: Any) -> Array | None:
    """A new int64 array of indices, or None unless each names one row."""
    if isinstance(indices, (list, tuple)):
        if indices and not is_row_number(indices[0]):
            return None
        try:
            return np.frombuffer(array.array("q", indices), np.int64)
        except (TypeError, OverflowError):
            return None
    if isinstance(indices, range) and len(indices) <= MAX_SPELLED_OUT_ROWS:
        return np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)
    if is_torch(indices) and _holds_row_numbers(indices):
        # Numpy() would make the original unresizable.
        indices = indices.to("cpu", copy=True).numpy()
    is_rows = isinstance(indices, np.ndarray) and indices.ndim == 1 and indices.dtype.kind in "iu"
    return indices.astype(np.int64) if is_rows else None


class _TypedRows(bytes):
    index_type: Any


def type_of_index(index: Any) -> Any:
    """The index's class, or its dtype if it is a tensor."""
    return index.dtype if is_torch(index) else type(index)


def index_type_of(rows: bytes) -> Any:
    return int if type(rows) is bytes else rows.index_type  # type: ignore[attr-defined]


def index_example(index_type: Any) -> Any:
    is_dtype = is_torch(index_type, "dtype")
    return (
        sys.modules["torch"].zeros((), dtype=index_type, device="cpu")
        if is_dtype
        else index_type(0)
    )


def with_type(rows: bytes, index_type: Any) -> bytes:
    if index_type is int:
        return rows
    typed = _TypedRows(rows)
    typed.index_type = index_type
    return typed


def packed_rows(indices: Any) -> bytes | None:
    """Packs indices as int64 bytes that record their common type. None if that is impossible."""
    if type(indices) is list and (rows := _bridge.look_up(indices, b"", _first(len(indices)))):
        return rows
    if (numbers := as_rows(indices)) is None or not len(numbers):
        return None
    is_mixed = isinstance(indices, (list, tuple)) and len(set(map(type, indices))) > 1
    return None if is_mixed else with_type(numbers.tobytes(), type_of_index(indices[0]))


@functools.lru_cache(maxsize=4)
def _first(count: int) -> bytes:
    return np.arange(count).tobytes()


def unpacked_rows(indices: Any) -> Any:
    """Undoes `packed_rows`, for torch's fetcher. Other indices are returned unchanged."""
    if not isinstance(indices, bytes):
        return indices
    rows, index_type = np.frombuffer(indices, np.int64), index_type_of(indices)
    if is_torch(index_type, "dtype"):
        return list(sys.modules["torch"].tensor(rows, dtype=index_type, device="cpu"))
    return rows.tolist() if index_type is int else list(rows.astype(index_type))


def copied_indices(indices: Any) -> Any:
    return indices.clone() if is_torch(indices) else copy.copy(indices)


def look_up(indices: Any, rows: bytes) -> bytes | None:
    """`indices[row]` for each int64 in `rows`, or None unless each of those names one row."""
    if type(indices) is list and (found := _bridge.look_up(indices, b"", rows)) is not None:
        return found
    positions = np.frombuffer(rows, np.int64)
    try:
        if isinstance(indices, range):
            is_inside = positions.view(np.uint64).max() < len(indices)
            picked = indices.start + indices.step * positions if is_inside else None
        elif isinstance(indices, (list, tuple)):
            picked = as_rows([indices[position] for position in positions.tolist()])
        else:
            picked = as_rows(indices[positions.copy()])  # torch warns of read-only arrays
    except (IndexError, OverflowError):
        return None
    return None if picked is None else picked.tobytes()


def look_up_in(indices: Any) -> Callable[[bytes], bytes | None]:
    """A faster `look_up` for indices used at every batch. For a list it takes 16 bytes a row."""
    if type(indices) is not list or type(indices[0] if indices else None) is not int:
        return functools.partial(look_up, indices)
    items = tuple(indices)
    find = functools.partial(_bridge.look_up, indices, _bridge.index_table(items))
    vars(find)["items"] = items  # keeps them alive, since the table holds their addresses
    return find
