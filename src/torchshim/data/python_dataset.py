"""Map-style Python datasets, as native workers call them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torchshim._native.arguments import wrong_type
from torchshim._native.handle import Handle
from torchshim._native.library import lib
from torchshim._native.request import Opaque, Request

Collate = Callable[[list[Any]], Any]


class PythonDataset(Handle, struct="ts_dataset"):
    """Reads and collates one batch at a time, on whichever thread the loader picks."""

    def __init__(self, dataset: Any, collate_fn: Collate | None) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise wrong_type("dataset", "an object with __len__ and __getitem__", dataset)
        if collate_fn is None:
            from torch.utils.data import default_collate

            collate_fn = default_collate
        elif not callable(collate_fn):
            raise wrong_type("collate_fn", "callable", collate_fn)
        self._dataset = dataset
        self._collate = collate_fn
        # Held strongly from C++, a dataset that refers to its loader could never be collected.
        fetch = weakref.WeakMethod(self._fetch)

        def fetch_if_alive(rows: list[int], unpadded: int) -> Any:
            return method(rows, unpadded) if (method := fetch()) else None

        self._own(lib.ts_dataset_from_host(Request(Opaque(fetch_if_alive))))

    def __len__(self) -> int:
        return len(self._dataset)

    def _fetch(self, rows: list[int], unpadded: int) -> Any:
        dataset = self._dataset
        try:
            if fetch_many := getattr(dataset, "__getitems__", None):
                return self._collate(fetch_many(rows))
            return self._collate([dataset[row] for row in rows])
        except StopIteration as error:
            # As itself, it would end the user's loop in silence.
            raise RuntimeError("the dataset or its collate_fn raised StopIteration") from error
