"""The order of torch's own samplers as arrays, drawn from the same generators as they draw it.

Each function gives the chunk of rows that starts at `first`. A chunk ends wherever the sampler
uses its generator again, so that a generator which other code shares goes through the same states
at the same moments.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils import data

from torchshim._common.numpy_arrays import Array
from torchshim._native.library import check, ffi, lib
from torchshim.data.torch_internals import generator_impl

_DRAWS_AT_ONCE = 32  # of RandomSampler, with replacement
_CHUNK = 2**16
# Up to here, randperm takes one 32-bit number for each swap.
_MAX_NARROW_ROWS = 2**32 // 20 - 1


@dataclasses.dataclass
class Draws:
    """What a sampler reads once, as its iteration starts."""

    sampler: Any
    rows: int = 0
    count: int = 0
    generator: Any = None
    is_private: bool = False  # no other code has the generator


Chunks = Callable[[Draws, int, int], Array | None]
"""Takes the counts of rows drawn so far and still needed. Returns a chunk, or None at the end."""


def _array(rows: torch.Tensor) -> Array:
    return rows.cpu().numpy()


def _is_ours_to_shuffle(rows: int, generator: torch.Generator) -> bool:
    return rows <= _MAX_NARROW_ROWS and generator.device.type == "cpu"


def _shuffled(rows: int, generator: torch.Generator) -> Array:
    if not _is_ours_to_shuffle(rows, generator):
        return _array(torch.randperm(rows, generator=generator))
    order = np.empty(rows, np.int64)
    check(lib.ts_torch_shuffle(generator_impl(generator), ffi.from_buffer(order), rows))
    return order


def _skip_shuffle(rows: int, generator: torch.Generator) -> None:
    """Moves a generator on as a shuffle would."""
    if _is_ours_to_shuffle(rows, generator):
        check(lib.ts_torch_shuffle(generator_impl(generator), ffi.NULL, rows))
    else:
        _shuffled(rows, generator)


def _sequential(draws: Draws, first: int, needed: int) -> Array | None:
    return np.arange(first, min(first + _CHUNK, draws.rows)) if first < draws.rows else None


def random_chunk(draws: Draws, first: int, needed: int) -> Array | None:
    rows, count, generator = draws.rows, draws.count, draws.generator
    if draws.sampler.replacement:
        wanted = max(needed, _CHUNK) if draws.is_private else needed
        length = min(wanted + -wanted % _DRAWS_AT_ONCE, count - first)
        return _array(torch.randint(rows, (length,), generator=generator)) if length else None
    if first < (whole := count - count % rows):
        return _shuffled(rows, generator)
    if first == whole and (rest := draws.sampler.num_samples % rows):
        return _shuffled(rows, generator)[:rest]
    if first == whole and not draws.is_private:  # torch shuffles once more, and uses no row of that
        _skip_shuffle(rows, generator)
    return None


def _subset(draws: Draws, first: int, needed: int) -> Array | None:
    """Positions in the sampler's `indices`, which it reads only as each is asked for."""
    return None if first or not draws.rows else _shuffled(draws.rows, draws.generator)


def _weighted(draws: Draws, first: int, needed: int) -> Array | None:
    settings = draws.sampler.weights, draws.sampler.num_samples, draws.sampler.replacement
    return None if first else _array(torch.multinomial(*settings, generator=draws.generator))


def _distributed(draws: Draws, first: int, needed: int) -> Array | None:
    if first:
        return None
    sampler = draws.sampler
    rows, total = len(sampler.dataset), sampler.total_size
    missing = rows - total if sampler.drop_last else total - rows
    if not total or not rows or missing < 0 or total != sampler.num_samples * sampler.num_replicas:
        return np.array(own, np.int64) if (own := list(sampler)) else None  # torch may complain
    if sampler.shuffle:
        order = _shuffled(rows, torch.Generator().manual_seed(sampler.seed + sampler.epoch))
    else:
        order = np.arange(rows)
    evened = order[:total] if total <= rows else np.resize(order, total)
    return np.ascontiguousarray(evened[sampler.rank :: sampler.num_replicas])


_CHUNKS: dict[object, Chunks] = {
    data.SequentialSampler.__iter__: _sequential,
    data.RandomSampler.__iter__: random_chunk,
    data.SubsetRandomSampler.__iter__: _subset,
    data.WeightedRandomSampler.__iter__: _weighted,
    data.DistributedSampler.__iter__: _distributed,
}


def chunks_of(sampler: object) -> Chunks | None:
    return _CHUNKS.get(getattr(type(sampler), "__iter__", None))


def draws_on_a_gpu(sampler: Any) -> bool:
    """Whether one of torch's samplers draws from a GPU's global generator, and not the CPU's."""
    if (chunks := chunks_of(sampler)) not in (_subset, _weighted) or sampler.generator is not None:
        return False
    if chunks is _subset:
        return torch.get_default_device().type != "cpu"
    weights = getattr(sampler, "weights", None)  # a subclass may set them later
    return isinstance(weights, torch.Tensor) and not weights.is_cpu


def needs_no_generator(sampler: object) -> bool:
    return chunks_of(sampler) in (_sequential, _distributed)


def gives_positions(sampler: object) -> bool:
    return chunks_of(sampler) is _subset


def is_stock_batching(sampler: object) -> bool:
    return getattr(type(sampler), "__iter__", None) is data.BatchSampler.__iter__


def source_generator(sampler: Any) -> Any:
    """The generator that decides a known sampler's order, if one does."""
    return None if needs_no_generator(sampler) else sampler.generator or torch.default_generator


def begin_draws(sampler: Any) -> Draws:
    if (chunks := chunks_of(sampler)) is random_chunk:
        return begin_random_draws(sampler)
    draws = Draws(sampler, generator=source_generator(sampler))
    if chunks in (_sequential, _subset):
        draws.rows = len(sampler.indices if chunks is _subset else sampler.data_source)
    return draws


def begin_random_draws(sampler: Any) -> Draws:
    rows, generator = len(sampler.data_source), sampler.generator
    draws = Draws(sampler, rows, sampler.num_samples, generator, is_private=generator is None)
    if draws.is_private:
        seed = int(torch.empty((), dtype=torch.int64).random_().item())
        draws.generator = torch.Generator().manual_seed(seed)
    return draws
