"""Wrappers for the private iterators and fetchers of torch's DataLoader.

Other files use private names too: `thread_workers.py` overrides the iterator's methods,
`streams.py` reads the fetcher's attributes, `loader.py`, `loader_pass.py` and `reading_mode.py`
name a few more, and `data/torch_internals.py` has collation and pinning.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import IterableDataset, IterDataPipe, MapDataPipe, dataloader, graph_settings

from torchshim._common.argument_checks import overrides
from torchshim.data.generators import copy_with_state, state_of

_is_profiling = torch._C._autograd._profiler_enabled


def index_sampler_of(loader: Any) -> Any:
    return loader._index_sampler


def is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def has_own_iterator(loader: Any) -> bool:
    return overrides(loader, dataloader.DataLoader, "_get_iterator")


def seed_generator_of(loader: Any) -> Any:
    return loader.generator or torch.default_generator


class Settings:
    """The loader as torch's iterators should see it: with our feed, and without the transform.

    `seeding` is the state from which the workers' seed is drawn. If it is given, the loader's own
    generator is left as it is.
    """

    def __init__(self, loader: Any, feed: Any, seeding: bytes | None) -> None:
        self._loader, self._index_sampler, self.seeding = loader, feed, seeding
        self.collate_fn = vars(loader)["collate_fn"]
        self.timeout = float(vars(loader)["timeout"])
        generator = seed_generator_of(loader)
        self._generator = generator if seeding is None else copy_with_state(generator, seeding)

    @property
    def generator(self) -> Any:
        """Records the generator's state just as torch draws the workers' seed from it."""
        self.seeding = self.seeding or state_of(self._generator)
        return (
            self._loader.generator
            if self._generator is torch.default_generator
            else self._generator
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._loader)  # for a subclass's `_get_iterator` that calls `super()`


class OwnIterator(dataloader._BaseDataLoaderIter):
    """Uses the sampler and the generators as torch's iterator does, and starts no process."""

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        self.pins, self.base_seed = self._pin_memory, int(self._base_seed)

    def open_fetcher(self) -> Any:
        arguments = self._dataset, self._auto_collation, self._collate_fn, self._drop_last
        self._dataset_fetcher = dataloader._DatasetKind.create_fetcher(
            self._dataset_kind, *arguments
        )
        return self._dataset_fetcher

    def _shutdown_workers(self) -> None:
        """Programs call this on a loader's persistent iterator."""


class NoWorkers(OwnIterator):
    """Torch's iterator set-up without any reading, which a `Reader` does instead."""

    gathering: Any = None  # the dataset as persistent workers would keep it

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        if settings.num_workers:
            self._reset(settings, first_iter=True)
        elif isinstance(self._dataset, (IterDataPipe, MapDataPipe)):
            graph_settings.apply_sharding(self._dataset, self._world_size, self._rank)


def torchs_iterator(settings: Any) -> Any:
    """The iterator that the loader's class makes: torch's with workers, or a subclass's own."""
    return settings.__class__._get_iterator(settings)


def keeps_workers(loader: Any) -> bool | None:
    """Whether the iterator that `persistent_workers` has kept has workers, or None without one."""
    return None if loader._iterator is None else not isinstance(loader._iterator, NoWorkers)


def kept_iterator(loader: Any, has_workers: bool) -> Any:
    """The iterator that `persistent_workers` has kept, if it is of the kind that is needed."""
    return loader._iterator if keeps_workers(loader) == has_workers else None


def drop_kept_iterator(loader: Any) -> None:
    loader._iterator = None


def feed_of(iterator: Any) -> Any:
    return iterator._index_sampler


def open_iterator(loader: Any, settings: Settings, kept: Any, make: Callable[[Any], Any]) -> Any:
    if kept is not None:
        kept._index_sampler = feed_of(settings)
        kept._reset(settings)
        return kept
    opened = make(settings)
    if loader.persistent_workers:
        loader._iterator = opened
    return opened


def next_from_workers(iterator: Any) -> Any:
    return iterator._next_data()


def with_profiler_mark(iterator: Any, read: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `read`, inside torch's profiler range only while profiling, as the range is slow."""
    if not _is_profiling():
        return read(*arguments)
    with torch.autograd.profiler.record_function(iterator._profile_name):
        return read(*arguments)


def captured_error(worker: int) -> ExceptionWrapper:
    """The exception being handled, in the form that torch sends to the loop's process."""
    return ExceptionWrapper(where=f"in DataLoader worker process {worker}")


def replace_fetchers(dataset: Any, open_ours: Callable[[Callable[[], Any], Any], Any]) -> None:
    """Makes this worker process read `dataset` through what `open_ours` returns."""
    create = dataloader._DatasetKind.create_fetcher

    def create_fetcher(kind: int, given: Any, auto: bool, collate_fn: Any, drop_last: bool) -> Any:
        open_torchs = functools.partial(create, kind, given, auto, collate_fn, drop_last)
        return open_ours(open_torchs, collate_fn) if given is dataset else open_torchs()

    dataloader._DatasetKind.create_fetcher = staticmethod(create_fetcher)  # type: ignore[method-assign]
