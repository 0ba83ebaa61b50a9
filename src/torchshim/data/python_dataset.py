"""Map-style Python datasets, as native workers call them."""

from __future__ import annotations

import ctypes
import importlib
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torchshim._common.argument_checks import wrong_type
from torchshim._common.torch_internals import is_torch
from torchshim._native import _ffi
from torchshim._native.handle import Handle
from torchshim._native.library import lib
from torchshim._native.request import Opaque, Request
from torchshim.data.shared_files import FileGuard
from torchshim.data.torch_internals import pinned
from torchshim.tensor import is_numpy

Collate = Callable[[list[Any]], Any]
ROW_READERS = "__len__", "__getitem__", "__getitems__"


_fetching_threads: list[int] = []


def abandon_batches_in_progress() -> None:
    """Raises SystemExit in workers that are reading a batch.

    Python kills threads at exit, which aborts the process if one is inside a torch operator.
    """
    for thread in set(_fetching_threads) - {threading.get_ident()}:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread), ctypes.py_object(SystemExit)
        )


def require_dataset(dataset: object) -> None:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise wrong_type("dataset", "an object with __len__ and __getitem__", dataset)


def examples_of(dataset: Any, rows: list[int]) -> Any:
    fetch_many = getattr(dataset, "__getitems__", None)
    return fetch_many(rows) if fetch_many else [dataset[row] for row in rows]


def _is_columns(batch: Any, examples: Any) -> bool:
    """Whether a batch is a sequence of columns, not of examples such as collated strings."""
    if isinstance(batch, list) and isinstance(examples, list):
        return len(batch) != len(examples) or set(map(id, batch)) != set(map(id, examples))
    if isinstance(batch, list) and examples is None:
        return not all(isinstance(each, (str, bytes)) for each in batch)
    return isinstance(batch, (tuple, list))


def _mask_for(batch: Any, rows: int, unpadded: int) -> Any:
    """The padding mask: a NumPy array if only NumPy is used, and otherwise a torch tensor."""
    parts = batch if isinstance(batch, (tuple, list)) else [batch]
    use_torch = "torch" in sys.modules and (
        any(map(is_torch, parts)) or not any(map(is_numpy, parts))
    )
    return importlib.import_module("torch" if use_torch else "numpy").arange(rows) < unpadded


class PythonDataset(Handle, struct="ts_dataset"):
    """Reads and collates one batch at a time, on whichever thread the loader picks.

    `gather` makes a whole batch at once, or gives None for one that it leaves to the dataset.
    """

    _ptr: _ffi.ts_dataset

    def __init__(
        self,
        dataset: Any,
        collate_fn: Collate | None,
        with_mask: bool,
        pin_memory: bool,
        is_ordered: bool,
        gather: Callable[[list[int]], Any] | None = None,
    ) -> None:
        require_dataset(dataset)
        if collate_fn is None:
            from torch.utils.data import default_collate

            collate_fn = default_collate
        elif not callable(collate_fn):
            raise wrong_type("collate_fn", "callable", collate_fn)
        self.dataset, self._file_guard = dataset, FileGuard(dataset, is_ordered)
        self._with_mask, self._pin_memory = with_mask, pin_memory
        self._collate, self._gather = collate_fn, gather
        # If C++ held a strong reference, a dataset that refers to its loader could never be
        # collected.
        fetch = weakref.WeakMethod(self._fetch)

        def fetch_if_alive(rows: list[int], unpadded: int) -> Any:
            return method(rows, unpadded) if (method := fetch()) else None

        self._own(lib.ts_dataset_from_host(Request(Opaque(fetch_if_alive))))

    def _fetch(self, rows: list[int], unpadded: int) -> Any:
        _fetching_threads.append(thread := threading.get_ident())
        try:
            examples = None
            if (batch := self._gather and self._gather(rows)) is None:
                examples = self._file_guard.read(lambda: examples_of(self.dataset, rows))
                batch = self._collate(examples)
        except StopIteration as error:
            # An escaping StopIteration would silently end the user's loop.
            raise RuntimeError("the dataset or its collate_fn raised StopIteration") from error
        finally:
            _fetching_threads.remove(thread)
        if self._with_mask:
            is_columns = self._collate is not list and _is_columns(batch, examples)
            mask = _mask_for(batch, len(rows), unpadded)
            batch = (*batch, mask) if is_columns else (batch, mask)
        return pinned(batch) if self._pin_memory else batch
