"""Follows where a traced attention layer keeps its batch, heads and steps, through all its views.

Each size that depends on the input is modelled as a prime that is larger than any constant. Sizes
are only multiplied and divided exactly, so two of them are equal numbers only if they are equal for
every input.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torchshim.migrate.decompile.stock.terms import Term, require

BATCH, QUERIES, KEYS = 2**89 - 1, 2**107 - 1, 2**127 - 1


class Factor(NamedTuple):
    """One index into a tensor. An empty name means that the tensor is broadcast along it."""

    name: str
    size: int


Axis = tuple[Factor, ...]
"""The indices that one dimension runs through, the last one fastest."""
Layout = list[Axis]


def axis(*factors: Factor) -> Axis:
    return tuple(factor for factor in factors if factor.size != 1)


def length(factors: Axis) -> int:
    return math.prod(factor.size for factor in factors)


def _regrouped(layout: Layout, sizes: list[int]) -> Layout:
    pending = [factor for each in layout for factor in each]
    rest, groups = length(tuple(pending)) // max(1, abs(math.prod(sizes))), []
    for size in (rest if each == -1 else each for each in sizes):
        group: Axis = ()
        while pending and length(group) < size:
            group += (pending.pop(0),)
        require(length(group) == size)
        groups.append(group)
    require(not pending)
    return groups


def _position(dim: Any, rank: int) -> int:
    require(isinstance(dim, int) and -rank <= dim < rank)
    return int(dim % rank)


def at(layout: Layout, dim: Any) -> int:
    return _position(dim, len(layout))


def viewed(term: Term, layout: Layout, given: list[Any]) -> Layout | None:
    """The layout after an operator that computes nothing. `given` are its other operands."""
    result = list(layout)
    if term.name in ("view", "reshape") and isinstance(given[0], list):
        return _regrouped(layout, given[0])
    if term.name == "permute":
        return [layout[at(layout, dim)] for dim in given[0]]
    if term.name == "transpose":
        first, second = (at(layout, dim) for dim in given)
        result[first], result[second] = layout[second], layout[first]
    elif term.name == "unflatten":
        dim = at(layout, given[0])
        result[dim : dim + 1] = _regrouped([layout[dim]], given[1])
    elif term.name == "unsqueeze":
        result.insert(_position(given[0], len(layout) + 1), ())
    elif term.name == "squeeze":
        require(given and not result.pop(at(layout, given[0])))
    elif term.name == "expand":
        require(len(given[0]) == len(layout))
        for dim, size in enumerate(given[0]):
            result[dim] = layout[dim] or axis(Factor("", abs(size)))
            require(size in (-1, length(result[dim])))
    elif term.name != "contiguous":
        return None
    return result


def broadcast(first: Layout, second: Layout) -> Layout:
    """The layout of a sum, whose operands must agree on what each dimension stands for."""
    rank, result = max(len(first), len(second)), []
    padded = ([()] * (rank - len(each)) + each for each in (first, second))
    for ours, theirs in zip(*padded, strict=True):
        pairs = list(zip(ours or theirs, theirs or ours, strict=False))
        require(not ours or not theirs or len(ours) == len(theirs))
        require(all(a.size == b.size and (a == b or not a.name or not b.name) for a, b in pairs))
        result.append(tuple(a if a.name else b for a, b in pairs))
    return result
