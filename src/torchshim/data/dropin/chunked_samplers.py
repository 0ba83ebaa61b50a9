"""Draws a `RandomSampler`'s indices in chunks, when a framework has wrapped or subclassed it.

The framework's own code still decides the batches. It runs on a view of each sampler, which shares
the original's attributes.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from torchshim.data.dropin import known_samplers

_ROWS_PER_LIST = 2048  # few enough for their ints to stay in the cache
_STOCK_ITER = data.RandomSampler.__iter__

WRAPPERS: dict[type, str] = {data.BatchSampler: "sampler"}
"""Classes that only iterate over another sampler, and the attribute that holds it."""
RANDOM_SAMPLERS: set[type] = {data.RandomSampler}
"""Classes that leave the drawing to `RandomSampler.__iter__`."""


def _lists_of_rows(sampler: Any) -> Iterator[list[int]]:
    draws, first = known_samplers.begin_random_draws(sampler), 0
    while (chunk := known_samplers.random_chunk(draws, first, 1)) is not None:
        for start in range(0, len(chunk), _ROWS_PER_LIST):
            yield chunk[start : start + _ROWS_PER_LIST].tolist()
        first += len(chunk)


class _ChunkedRandomSampler(data.RandomSampler):
    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(_lists_of_rows(self))


@functools.cache
def _view_class(cls: type) -> type:
    if (name := WRAPPERS.get(cls)) is not None:
        return type(cls.__name__, (cls,), {name: property(lambda view: chunked(vars(view)[name]))})
    if cls is data.RandomSampler:
        return _ChunkedRandomSampler
    return type(cls.__name__, (cls, _ChunkedRandomSampler), {})


def _leads_to_random_sampler(sampler: Any) -> bool:
    while (name := WRAPPERS.get(type(sampler))) is not None:
        sampler = getattr(sampler, name)
    return type(sampler) in RANDOM_SAMPLERS and data.RandomSampler.__iter__ is _STOCK_ITER


def chunked(sampler: Any) -> Any:
    """The sampler, or a quicker view that gives the same indices from the same draws."""
    if not _leads_to_random_sampler(sampler):
        return sampler
    view: Any = object.__new__(_view_class(sampler.__class__))
    view.__dict__ = vars(sampler)
    return view
