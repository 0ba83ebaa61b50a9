"""Where a pass's batches come from: the native gather, or one of torch's own iterators.

This is the one place that knows the private parts of torch's DataLoader.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils import data
from torch.utils.data import dataloader

from torchshim._torch import pinned
from torchshim.data.dropin.gathering import Gathering
from torchshim.data.dropin.order import Order

_version_of = operator.attrgetter("_version")


class Batches(NamedTuple):
    iterator: Iterator[Any]
    counter: str  # its attribute that counts the batches that it has given or failed on
    counted: object
    uncounted: int = 0


def index_sampler_of(loader: Any) -> Any:
    return loader._index_sampler


class _Settings:
    """The loader as torch's iterators should see it: with our order, and without the transform."""

    def __init__(self, loader: Any, order: Order) -> None:
        self._loader, self._index_sampler = loader, order
        self.collate_fn = vars(loader)["collate_fn"]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class _NoWorkers(dataloader._BaseDataLoaderIter):
    """Uses the sampler and the generators as torch's iterator would, and starts no process."""

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        if settings.num_workers:
            self._reset(settings, first_iter=True)


def _opened(loader: Any, order: Order, is_native: bool) -> Any:
    settings: Any = _Settings(loader, order)
    kept = loader._iterator
    if kept is not None and isinstance(kept, _NoWorkers) == is_native:
        kept._index_sampler = order
        kept._reset(settings)
        return kept
    opened = _NoWorkers(settings) if is_native else type(loader)._get_iterator(settings)
    if loader.persistent_workers:
        loader._iterator = opened
    return opened


class _NativeIterator:
    def __init__(self, loader: Any, order: Order, gathering: Gathering) -> None:
        opened = _opened(loader, order, is_native=True)
        self._order, self._gathering, self._pin_memory = order, gathering, opened._pin_memory
        self._fetcher = dataloader._DatasetKind.create_fetcher(
            opened._dataset_kind, loader.dataset, opened._auto_collation, opened._collate_fn, False
        )
        self.done = order.handed
        self._ready: list[Any] = []  # in reverse order
        self._watched, self._versions = gathering.watched, list(map(_version_of, gathering.watched))
        self._may_gather_ahead = gathering.may_gather_ahead
        # Torch draws this many batches ahead for its workers, which moves the generators on.
        self._lead = loader.num_workers * (loader.prefetch_factor or 0)
        order.draw_until(self.done + self._lead)

    def __iter__(self) -> _NativeIterator:
        return self

    def __next__(self) -> Any:
        if not self._ready or list(map(_version_of, self._watched)) != self._versions:
            self._refill()
        self.done += 1
        return self._ready.pop()

    def _refill(self) -> None:
        order = self._order
        if self._ready:  # the loop writes to the dataset, and will probably do so again
            self._ready, self._may_gather_ahead = [], False
        order.draw_until(self.done + self._lead + 1)
        reach = order.drawn - self.done - (0 if order.exhausted else self._lead)
        run = order.run_from(self.done)[: reach if self._may_gather_ahead else 1]
        if not len(run):
            raise StopIteration
        self._versions = list(map(_version_of, self._watched))
        try:
            batches = self._gathering.gather(run, self._pin_memory) or [self._fetch(run[0])]
        except Exception:
            self.done += 1  # as in torch, the next call goes on with the next batch
            raise
        self._ready = batches[::-1]

    def _fetch(self, indices: Any) -> Any:
        """Torch's own result, or its own error, for indices that are negative or out of range."""
        is_ours = type(indices).__module__ == "numpy"
        batch = self._fetcher.fetch(indices.tolist() if is_ours else indices)
        return pinned(batch) if self._pin_memory else batch


def open_batches(loader: Any, order: Order, gathering: Gathering | None) -> Batches:
    """Starts at `order.handed`."""
    if gathering is not None:
        native = _NativeIterator(loader, order, gathering)
        return Batches(native, "done", native)
    opened = _opened(loader, order, is_native=False)
    if isinstance(loader.dataset, data.IterableDataset):
        return Batches(opened, "_num_yielded", opened)
    if loader.num_workers:
        counter = "_rcvd_idx" if loader.in_order else "_num_yielded"
        return Batches(opened, counter, opened, order.handed)
    return Batches(opened, "taken", order)
