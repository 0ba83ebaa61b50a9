"""Replaying code that draws from a generator between the draws of the training loop."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import TypeVar

from torchshim.data.variables import Snapshot, Variables

T = TypeVar("T")


class DrawLog:
    """Logs a generator's state before each step that draws from it after other code has."""

    def __init__(self, variables: Variables, length: int) -> None:
        self._variables = variables
        self.watched: Iterable[str] = list(variables.generators)
        self.used: set[str] = set()
        self.entries = collections.deque[tuple[int, Snapshot]](maxlen=length)
        self._as_left: Snapshot = {}

    def run(self, number: int, step: Callable[[], T]) -> T:
        before = self._variables.generator_states(self.watched)
        try:
            return step()
        finally:
            after = self._variables.generator_states(self.watched)
            if after != before:
                drawn = {name: state for name, state in after.items() if state != before[name]}
                entry = {n: before[n] for n in drawn if before[n] != self._as_left.get(n)}
                if entry:
                    self.entries.append((number, entry))
                self._as_left |= drawn
                self.used.update(drawn)
