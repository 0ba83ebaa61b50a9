"""The private parts of torch's DataLoader, which only this file knows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, dataloader

from torchshim._checks import overrides
from torchshim._torch import pinned
from torchshim.data.dropin.order import Order

_is_profiling = torch._C._autograd._profiler_enabled


def index_sampler_of(loader: Any) -> Any:
    return loader._index_sampler


def is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def has_own_iterator(loader: Any) -> bool:
    return overrides(loader, dataloader.DataLoader, "_get_iterator")


def can_do_without_workers(loader: Any) -> bool:
    """Torch refuses these settings of a loader unless it has workers."""
    return not (loader.multiprocessing_context or loader.persistent_workers or loader.timeout)


class _Settings:
    """The loader as torch's iterators should see it: with our order, and without the transform."""

    def __init__(self, loader: Any, order: Order) -> None:
        self._loader, self._index_sampler = loader, order
        self.collate_fn = vars(loader)["collate_fn"]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._loader)  # for a subclass's `_get_iterator` that calls `super()`


class _NoWorkers(dataloader._BaseDataLoaderIter):
    """Uses the sampler and the generators as torch's iterator would, and starts no process."""

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        if settings.num_workers:
            self._reset(settings, first_iter=True)

    def _shutdown_workers(self) -> None:
        """Programs call this on a loader's persistent iterator."""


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


class Opened(NamedTuple):
    iterator: Any
    fetch: Callable[[], Any]
    # Its attribute that counts the batches given or failed on. Without one, each batch is taken
    # from the order just as it is asked for.
    counter: str | None


def open_iterator(loader: Any, order: Order) -> Opened:
    iterator = _opened(loader, order, is_native=False)
    if is_stream(loader) or (loader.num_workers and not loader.in_order):
        return Opened(iterator, iterator.__next__, "_num_yielded")
    is_plain = not overrides(iterator, dataloader._BaseDataLoaderIter, "__next__")

    def fetch() -> Any:
        # `__next__` only adds a mark for the profiler, which costs more than all our counting.
        return iterator._next_data() if is_plain and not _is_profiling() else next(iterator)

    return Opened(iterator, fetch, "_rcvd_idx" if loader.num_workers else None)


def open_without_workers(loader: Any, order: Order) -> tuple[Callable[[Any], Any], bool]:
    """Torch's way from indices to a batch, and whether batches are to be pinned."""
    opened = _opened(loader, order, is_native=True)
    fetcher = dataloader._DatasetKind.create_fetcher(
        opened._dataset_kind, loader.dataset, opened._auto_collation, opened._collate_fn, False
    )
    if opened._pin_memory:
        return lambda indices: pinned(fetcher.fetch(indices)), True
    return fetcher.fetch, False
