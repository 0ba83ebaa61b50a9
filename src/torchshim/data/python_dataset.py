"""Map-style Python datasets, as native workers call them."""

from __future__ import annotations

import importlib
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torchshim._native.arguments import wrong_type
from torchshim._native.handle import Handle
from torchshim._native.library import lib
from torchshim._native.request import Opaque, Request
from torchshim._torch import is_torch, pinned
from torchshim.tensor import is_numpy

Collate = Callable[[list[Any]], Any]


def require_dataset(dataset: object) -> None:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise wrong_type("dataset", "an object with __len__ and __getitem__", dataset)


def _mask_for(batch: Any, rows: int, unpadded: int) -> Any:
    """NumPy beside NumPy columns or where torch is not in use, and torch otherwise."""
    parts = batch if isinstance(batch, (tuple, list)) else [batch]
    use_torch = "torch" in sys.modules and (
        any(map(is_torch, parts)) or not any(map(is_numpy, parts))
    )
    return importlib.import_module("torch" if use_torch else "numpy").arange(rows) < unpadded


class PythonDataset(Handle, struct="ts_dataset"):
    """Reads and collates one batch at a time, on whichever thread the loader picks."""

    def __init__(
        self, dataset: Any, collate_fn: Collate | None, with_mask: bool, pin_memory: bool
    ) -> None:
        require_dataset(dataset)
        if collate_fn is None:
            from torch.utils.data import default_collate

            collate_fn = default_collate
        elif not callable(collate_fn):
            raise wrong_type("collate_fn", "callable", collate_fn)
        self.dataset = dataset
        self._with_mask, self._pin_memory = with_mask, pin_memory
        self._collate = collate_fn
        # Held strongly from C++, a dataset that refers to its loader could never be collected.
        fetch = weakref.WeakMethod(self._fetch)

        def fetch_if_alive(rows: list[int], unpadded: int) -> Any:
            return method(rows, unpadded) if (method := fetch()) else None

        self._own(lib.ts_dataset_from_host(Request(Opaque(fetch_if_alive))))

    def __len__(self) -> int:
        return len(self.dataset)

    def _fetch(self, rows: list[int], unpadded: int) -> Any:
        dataset = self.dataset
        try:
            fetch_many = getattr(dataset, "__getitems__", None)
            batch = self._collate(
                fetch_many(rows) if fetch_many else [dataset[row] for row in rows]
            )
        except StopIteration as error:
            # As itself, it would end the user's loop in silence.
            raise RuntimeError("the dataset or its collate_fn raised StopIteration") from error
        if self._with_mask:
            is_columns = isinstance(batch, (tuple, list)) and self._collate is not list
            mask = _mask_for(batch, len(rows), unpadded)
            batch = (*batch, mask) if is_columns else (batch, mask)
        return pinned(batch) if self._pin_memory else batch
