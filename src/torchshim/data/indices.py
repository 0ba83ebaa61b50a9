"""Lists, arrays and tensors of row numbers."""

from __future__ import annotations

import array
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from torchshim._arrays import Array
from torchshim._native import _bridge
from torchshim._torch import is_torch

MAX_SPELLED_OUT_ROWS = 2**28  # a range takes no memory, but its rows as an array do


def is_row_number(index: Any) -> bool:
    """A bool, or a tensor with dimensions or of bytes, is not: it adds a dimension to the row."""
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
        indices = indices.to("cpu", copy=True).numpy()  # numpy() would fix the original's size
    is_rows = isinstance(indices, np.ndarray) and indices.ndim == 1 and indices.dtype.kind in "iu"
    return indices.astype(np.int64) if is_rows else None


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
    """`look_up` for indices that are read at every batch. For a list it takes 16 bytes a row."""
    if type(indices) is not list or type(indices[0] if indices else None) is not int:
        return functools.partial(look_up, indices)
    items = tuple(indices)
    find = functools.partial(_bridge.look_up, indices, _bridge.index_table(items))
    vars(find)["items"] = items  # the table holds their addresses
    return find
