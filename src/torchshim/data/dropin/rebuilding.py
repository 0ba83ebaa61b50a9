"""What a framework gets when it builds torch's own DataLoader from the parts of ours.

Accelerate keeps the dataset, the batch sampler and the collate_fn, so the native gather and the
transform travel in those.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from torchshim._arrays import Array
from torchshim._workarounds.frameworks import collate_fn_of_caller
from torchshim.data.dropin.bookmark import randomness_of
from torchshim.data.dropin.gathering import Ahead, Gathering, GatheringCache
from torchshim.data.dropin.known_samplers import known_runs
from torchshim.data.dropin.order import as_run
from torchshim.data.dropin.torch_iterators import can_do_without_workers
from torchshim.data.python_dataset import Collate, examples_of
from torchshim.data.transforms import Transform, transformed

PARTS = frozenset(["dataset", "batch_sampler", "collate_fn", "num_workers", "prefetch_factor"])


class _StandIn:
    def __init__(self, original: Any, cache: GatheringCache) -> None:
        vars(self).update(_original=original, _cache=cache)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._original, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)  # for isinstance

    def __reduce_ex__(self, protocol: object) -> Any:
        return type(self), (self._original, self._cache)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._original, name, value)

    def __len__(self) -> int:
        return len(self._original)


class _Dataset(_StandIn):
    def __getitem__(self, index: Any) -> Any:
        return self._original[index]

    def __add__(self, other: Any) -> Any:
        return self._original + original_of(other)

    def __getitems__(self, indices: Any) -> Any:
        """A finished batch for our `Collation`, and the examples for anybody else."""
        collation = collate_fn_of_caller()
        if type(collation) is Collation and collation.collate_fn is default_collate:
            is_known = type(indices) is _Indices and indices.run.cache is self._cache
            if is_known and (batch := indices.run.batch(indices)) is not None:
                return _Gathered(batch)
            gathering, run = self._cache.latest(), as_run(indices)
            if gathering is not None and (batches := gathering.gather(run, pin_memory=False)):
                return _Gathered(batches[0])
        return examples_of(self._original, indices)


class _Indices(list[int]):
    """A batch's indices, and which batch of which run they are."""

    __slots__ = "number", "run"
    run: _SharedRun
    number: int

    def __reduce__(self) -> Any:
        return list, (self[:],)  # for a worker process


class _SharedRun:
    """Batches of which this rank will be given every n-th, and gathers those ahead."""

    def __init__(self, rows: Array, cache: GatheringCache, gathering: Gathering) -> None:
        self._rows, self.cache, self._ahead = rows, cache, Ahead(gathering, pin_memory=False)
        self._latest, self._step = len(rows), 0

    def __iter__(self) -> Iterator[_Indices]:
        for number, rows in enumerate(self._rows):
            indices = _Indices(rows.tolist())
            indices.run, indices.number = self, number
            yield indices

    def batch(self, indices: _Indices) -> Any:
        if len(indices) != self._rows.shape[1]:
            return None  # Accelerate has filled the last batch up
        number, step = indices.number, indices.number - self._latest
        batch = self._ahead.take() if step == self._step > 0 else None
        self._latest, self._step = number, step
        if batch is None:
            return self._ahead.start(self._rows[number :: step if step > 0 else len(self._rows)])
        return batch


class _BatchSampler(_StandIn):
    """Only it learns of a new pass, when the dataset may have changed."""

    def __iter__(self) -> Iterator[Any]:
        gathering, runs = self._cache.refreshed(), known_runs(self._original)
        if gathering is None or runs is None:
            return iter(self._original)  # type: ignore[no-any-return]
        shared = (_SharedRun(run, self._cache, gathering) for run in runs)
        return itertools.chain.from_iterable(shared)


class _Gathered(NamedTuple):
    batch: Any


class Collation:
    """A `collate_fn` and then a transform."""

    def __init__(self, collate_fn: Collate, transform: Transform | None) -> None:
        self.collate_fn, self.transform = collate_fn, transform

    def __call__(self, examples: Any) -> Any:
        batch = examples.batch if type(examples) is _Gathered else self.collate_fn(examples)
        return batch if self.transform is None else transformed(batch, self.transform)


def native_part(loader: Any, name: str, cache: GatheringCache, transform: Transform | None) -> Any:
    """For a loader that gathers natively, and has a batch sampler."""
    part = vars(loader)[name]
    if name == "collate_fn":
        return Collation(part, transform)
    if name in ("dataset", "batch_sampler"):
        return (_Dataset if name == "dataset" else _BatchSampler)(part, cache)
    # Processes would only slow the gather down. But with them torch reads the sampler sooner,
    # which shows in the loop's random numbers if the two draw from one generator.
    randomness = randomness_of(loader)
    is_apart = randomness.is_stock and not randomness.names_default_generator
    if not (is_apart and can_do_without_workers(loader)):
        return part
    return 0 if name == "num_workers" else None


def original_of(part: Any) -> Any:
    return part._original if isinstance(part, _StandIn) else part
