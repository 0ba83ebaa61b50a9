"""The numbers that a run relied on, and the sides of branches that it took.

Two runs whose transcripts agree call the same operators with the same arguments.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from torchshim._common.trees import leaves
from torchshim.jit.source import SourceLocation
from torchshim.migrate.export.numbers import SYMBOLIC

Point = Mapping[Any, int]
"""A value for each sympy symbol that stands for a dynamic size."""


class Entry(NamedTuple):
    place: SourceLocation | None
    numbers: list[Any]  # None stands for an item that is no number
    may_be_fixed: bool  # whether the program may hold them as constants, and not compute them


def _believed(number: Any, point: Point, may_be_fixed: bool = False) -> Any:
    """The value that the program would use at `point`. None if the number is data-dependent."""
    if not isinstance(number, SYMBOLIC):
        return number
    expression, shapes = number.node.expr, number.node.shape_env
    if not expression.free_symbols <= point.keys():
        return None
    if may_be_fixed and not isinstance(number, torch.SymFloat):
        # Torch may put a constant in the place of what is one at every size from 2 up.
        bounds = shapes.bound_sympy(expression)
        expression = bounds.lower if bounds.is_singleton() else expression
    try:
        value = expression.subs(point)
        return bool(value) if isinstance(number, torch.SymBool) else float(value)
    except (ArithmeticError, TypeError):  # such as a division by a size of 0
        return math.nan


def _agree(first: Any, second: Any) -> bool:
    if first is None or second is None or first == second:
        return True
    return math.isclose(first, second) or (math.isnan(first) and math.isnan(second))


class Transcript:
    """An entry's key is its position within the sides of the branches around it."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, ...], Entry] = {}
        self._next: tuple[int, ...] = (0,)

    def add(
        self, place: SourceLocation | None, values: Any, may_be_fixed: bool = False
    ) -> tuple[int, ...]:
        key, self._next = self._next, (*self._next[:-1], self._next[-1] + 1)
        numbers = [x if isinstance(x, (int, float, *SYMBOLIC)) else None for _, x in leaves(values)]
        self._entries[key] = Entry(place, numbers, may_be_fixed)
        return key

    def note_decision(self, branch: tuple[int, ...], truth: bool) -> None:
        """Says that a branch, whose first number is its condition, takes one side only."""
        self._entries[branch].numbers[0] = truth

    @contextlib.contextmanager
    def inside(self, branch: tuple[int, ...], side: bool) -> Iterator[None]:
        outer, self._next = self._next, (*branch, side, 0)
        try:
            yield
        finally:
            self._next = outer

    def departure(self, concrete: Transcript, point: Point) -> Entry | None:
        """The first entry of `concrete`, a run at `point`, that differs from this symbolic run."""
        for key, actual in concrete._entries.items():
            general = self._entries.get(key)
            if general is None or len(general.numbers) != len(actual.numbers):
                return actual
            believed = (_believed(each, point, general.may_be_fixed) for each in general.numbers)
            if not all(map(_agree, believed, (_believed(each, {}) for each in actual.numbers))):
                return actual
        return None
