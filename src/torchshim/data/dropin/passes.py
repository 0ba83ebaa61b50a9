"""One pass over a `DataLoader`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchshim.data.dropin.iterators import Batches
from torchshim.data.dropin.order import Order
from torchshim.data.transforms import Transform, transformed


class LoaderPass:
    """Counts the batches that go out, and transforms them.

    Given a function for `batches`, it calls that only when the first batch is asked for.
    """

    def __init__(
        self, order: Order, batches: Batches | Callable[[], Batches], transform: Transform | None
    ) -> None:
        self._order, self._batches, self._transform = order, batches, transform

    def __iter__(self) -> LoaderPass:
        return self

    def __len__(self) -> int:
        return len(self._order)

    def __next__(self) -> Any:
        if type(self._batches) is not Batches:
            self._batches = self._batches()  # type: ignore[operator]
        iterator, counter, counted, uncounted = self._batches
        try:
            batch = next(iterator)
        except StopIteration:
            self._order.finished = True
            raise
        if self._transform is not None:
            batch = transformed(batch, self._transform)
        self._order.handed = uncounted + getattr(counted, counter)
        return batch

    def __getattr__(self, name: str) -> Any:
        """Programs reach into torch's iterator, as to shut its workers down."""
        batches = vars(self).get("_batches")
        return getattr(batches.iterator if type(batches) is Batches else object(), name)

    def __del__(self) -> None:
        self._order.iterating = False
