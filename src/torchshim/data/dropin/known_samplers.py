"""The order of torch's own samplers as arrays, drawn from the same generators as they draw it.

Each function yields a chunk wherever the sampler uses its generator, so that a generator which
other code shares goes through the same states at the same moments.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from torchshim._arrays import Array
from torchshim.data.nesting import as_rows

_DRAWS_AT_ONCE = 32  # of RandomSampler, with replacement
_MAX_CHUNK = 2**20
# Up to here, randperm takes one 32-bit number for each swap, and is quicker on int32.
_MAX_NARROW_ROWS = 2**24

Chunks = Callable[[Any, int], Iterator[Array]]


def _array(rows: torch.Tensor) -> Array:
    return rows.cpu().numpy()


def _shuffled(rows: int, generator: Any) -> Array:
    dtype = torch.int32 if rows <= _MAX_NARROW_ROWS else torch.int64
    return _array(torch.randperm(rows, generator=generator, dtype=dtype).long())


def _skip_shuffle(rows: int, generator: torch.Generator) -> None:
    """Moves a generator on as a shuffle would, in a third of the time."""
    if rows <= _MAX_NARROW_ROWS and generator.device.type == "cpu":
        torch.empty(rows - 1, dtype=torch.int32).random_(generator=generator)
    else:
        _shuffled(rows, generator)


def _sequential(sampler: Any, batch_size: int) -> Iterator[Array]:
    rows = len(sampler.data_source)
    return (np.arange(i, min(i + _MAX_CHUNK, rows)) for i in range(0, rows, _MAX_CHUNK))


def _random(sampler: Any, batch_size: int) -> Iterator[Array]:
    rows, count, generator = len(sampler.data_source), sampler.num_samples, sampler.generator
    if is_private := generator is None:
        generator = torch.Generator()
        generator.manual_seed(int(torch.empty((), dtype=torch.int64).random_().item()))
    if sampler.replacement:
        step, drawn = _MAX_CHUNK if is_private else batch_size, 0
        for needed in range(step, count + step, step):
            end = min(needed + -needed % _DRAWS_AT_ONCE, count)
            yield _array(torch.randint(rows, (end - drawn,), generator=generator))
            drawn = end
        return
    for _ in range(count // rows):
        yield _shuffled(rows, generator)
    if count % rows:
        yield _shuffled(rows, generator)[: count % rows]
    elif not is_private:  # torch shuffles once more, and uses no row of that
        _skip_shuffle(rows, generator)


def _subset(sampler: Any, batch_size: int) -> Iterator[Array]:
    order = _shuffled(len(sampler.indices), sampler.generator)
    rows = as_rows(sampler.indices)
    if rows is None:  # they go to the dataset as they are
        yield np.fromiter((sampler.indices[i] for i in order.tolist()), object)
    else:
        yield rows[order]


def _weighted(sampler: Any, batch_size: int) -> Iterator[Array]:
    settings = sampler.weights, sampler.num_samples, sampler.replacement
    yield _array(torch.multinomial(*settings, generator=sampler.generator))


def _distributed(sampler: Any, batch_size: int) -> Iterator[Array]:
    rows, total = len(sampler.dataset), sampler.total_size
    missing = rows - total if sampler.drop_last else total - rows
    if not rows or missing < 0 or total != sampler.num_samples * sampler.num_replicas:
        yield np.array(list(sampler), np.int64)  # for torch's own complaint
        return
    if sampler.shuffle:
        generator = torch.Generator()
        generator.manual_seed(sampler.seed + sampler.epoch)
        order = _shuffled(rows, generator)
    else:
        order = np.arange(rows)
    evened = order[:total] if total <= rows else np.resize(order, total)
    yield np.ascontiguousarray(evened[sampler.rank :: sampler.num_replicas])


def _seedable(sampler: Any, batch_size: int) -> Iterator[Array]:
    """Accelerate's sampler, which the Hugging Face Trainer puts in the place of torch's."""
    if sampler.generator is None:
        sampler.generator = torch.Generator(torch.get_default_device())
    sampler.generator.manual_seed(sampler.initial_seed + sampler.epoch)
    yield from _random(sampler, batch_size)
    sampler.set_epoch(sampler.epoch + 1)


_CHUNKS: dict[object, Chunks] = {
    data.SequentialSampler.__iter__: _sequential,
    data.RandomSampler.__iter__: _random,
    data.SubsetRandomSampler.__iter__: _subset,
    data.WeightedRandomSampler.__iter__: _weighted,
    data.DistributedSampler.__iter__: _distributed,
}


def _chunks_of(sampler: object) -> Chunks | None:
    cls = type(sampler)
    if (cls.__module__, cls.__name__) == ("accelerate.data_loader", "SeedableRandomSampler"):
        return _seedable
    return _CHUNKS.get(getattr(cls, "__iter__", None))


def is_stock(sampler: object) -> bool:
    return _chunks_of(sampler) is not None


def needs_no_generator(sampler: object) -> bool:
    return _chunks_of(sampler) in (_sequential, _distributed)


def is_stock_batching(sampler: object) -> bool:
    return getattr(type(sampler), "__iter__", None) is data.BatchSampler.__iter__


def _gives_the_same(make_samplers: Callable[[torch.Generator], list[Any]]) -> bool:
    """Compares two epochs of the samplers with ours, and the generator after them."""

    def outcome(read: Callable[[Any], Iterator[int]]) -> object:
        with torch.device("cpu"):
            samplers = make_samplers(generator := torch.Generator().manual_seed(0))
            return [list(read(each)) for each in 2 * samplers], generator.get_state().tolist()

    def read_in_chunks(sampler: Any) -> Iterator[int]:
        chunks = _chunks_of(sampler)
        return itertools.chain(*chunks(sampler, 7) if chunks else ())

    return outcome(iter) == outcome(read_in_chunks)


@functools.cache
def _is_drawn_as_here(seedable: type | None) -> bool:
    """A later torch or Accelerate may draw in another way, and is then read index by index."""
    rows: Any = range(41)
    if seedable is not None:
        return _gives_the_same(lambda generator: [seedable(rows, generator=generator)])
    return _gives_the_same(
        lambda generator: [
            data.RandomSampler(rows, generator=generator),
            data.RandomSampler(rows, True, 70, generator),
            data.SubsetRandomSampler(rows, generator),
            data.WeightedRandomSampler(rows, 50, generator=generator),
            data.DistributedSampler(rows, 3, 2, seed=5),
        ]
    )


def _runs(batch_sampler: Any, chunks: Chunks) -> Iterator[Array]:
    size, rest = batch_sampler.batch_size, np.empty(0, np.int64)
    for chunk in chunks(batch_sampler.sampler, size):
        rows = np.concatenate([rest, chunk]) if len(rest) else chunk
        whole = len(rows) - len(rows) % size
        if whole:
            yield rows[:whole].reshape(-1, size)
        rest = rows[whole:]
    if len(rest) and not batch_sampler.drop_last:
        yield rest.reshape(1, -1)


def known_runs(batch_sampler: Any) -> Iterator[Array] | None:
    """Arrays with one batch in each row, or None unless only torch's code decides the order."""
    if not is_stock_batching(batch_sampler):
        return None
    sampler = batch_sampler.sampler
    chunks = _chunks_of(sampler)
    seedable: type | None = type(sampler) if chunks is _seedable else None
    if chunks is None or not _is_drawn_as_here(seedable):
        return None
    return _runs(batch_sampler, chunks)
