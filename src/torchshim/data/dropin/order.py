"""The indices of one pass, and how far the pass has come."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from typing import Any

from torchshim.data.dropin.known_samplers import known_runs
from torchshim.data.dropin.randomness import Randomness, Snapshot
from torchshim.data.nesting import as_rows
from torchshim.data.places import Place
from torchshim.data.samplers import Sampler

Run = Any
"""Consecutive batches: an array with one in each row, or a tuple of one as a sampler gave it."""


def as_run(indices: Any) -> Run:
    rows = as_rows(indices)
    return (indices,) if rows is None or not rows.size else rows.reshape(1, -1)


def runs_to_gather(batch_sampler: Any) -> Iterator[Run]:
    return known_runs(batch_sampler) or map(as_run, batch_sampler)


def runs_as_given(index_sampler: Any) -> Iterator[Run]:
    return zip(index_sampler)


class Order:
    """Draws from the sampler no sooner than it is told to, and notes what a replay will need.

    Torch's iterators take it for their sampler.
    """

    def __init__(
        self, sampler: Any, open_runs: Callable[[Any], Iterator[Run]], randomness: Randomness
    ) -> None:
        self._sampler, self._open_runs, self.randomness = sampler, open_runs, randomness
        self.is_open_for_good = False  # torch's workers open their sampler twice
        self._may_count_epochs = randomness.epoch is not None and randomness.is_random
        self.handed = 0  # batches that the user has had
        self.finished = False  # the user's loop has ended
        self.iterating = True
        self.at_first_draw: Snapshot | None = None
        self.start: tuple[Place, int] | None = None  # in one of our samplers, and its epoch changes
        self.our_sampler: Sampler | None = None

    @property
    def is_open(self) -> bool:
        return self.iterating and not self.finished

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Order:
        if not self.is_open_for_good:
            self.at_opening = self.randomness.snapshot()
            self.sampler_states = self.randomness.sampler_states()
            self.at_first_draw = None
            self.drawn = self.taken = self._dropped = 0
            self.exhausted = False
            self.first_batch: Any = None
            self._latest_run: Run = (None,)
            self._waiting = collections.deque[Run]()
            self._runs = self._open_runs(self._sampler)
            self.epoch = self.randomness.epoch
        return self

    @property
    def latest_batch(self) -> Any:
        return self._latest_run[-1]

    def draw_until(self, batches: int) -> None:
        while self.drawn < batches and not self.exhausted:
            if is_first := self.at_first_draw is None:
                self.at_first_draw = self.randomness.snapshot()
                if (ours := self.our_sampler) is not None:
                    self.start = ours._next_start(), ours._epoch_changes()
            if (run := next(self._runs, None)) is None:
                self.exhausted = True
            else:
                self._waiting.append(run)
                self.drawn, self._latest_run = self.drawn + len(run), run
                if is_first:
                    self.first_batch = as_list(run[0])
            if is_first or self._may_count_epochs:
                self.epoch = self.randomness.epoch

    def run_from(self, batch: int) -> Run:
        """Batches that were drawn, from this one on. Those before it are forgotten."""
        waiting = self._waiting
        while waiting:
            if (offset := batch - self._dropped) < len(waiting[0]):
                return waiting[0][offset:]
            self._dropped += len(waiting.popleft())
        return ()

    def __next__(self) -> Any:
        if self.drawn == self.taken > 0 and not (self.exhausted or self._may_count_epochs):
            # The usual case, where the general path would show in the time of a small batch.
            if (run := next(self._runs, None)) is None:
                self.exhausted = True
                raise StopIteration
            self._latest_run = run
            self.drawn = self.taken = self.taken + 1
            return run[0]
        self.draw_until(self.taken + 1)
        if not (run := self.run_from(self.taken)):
            raise StopIteration
        self.taken += 1
        return run[0]


class Orders:
    """A loader's passes. A loop may peek at its own loader, or evaluate on it."""

    def __init__(self) -> None:
        self._newest: Order | None = None
        # Open passes, each with the batches that it had given as the newest began, and whether
        # that looked like a loop at work rather than an iterator that was left lying.
        self._earlier: list[tuple[Order, int, bool]] = []

    def add(self, order: Order) -> None:
        earlier = [(o, handed) for o, handed, _ in self._earlier]
        earlier += [(self._newest, 1)] if self._newest is not None else []
        self._earlier = [(o, o.handed, o.handed > before) for o, before in earlier if o.is_open]
        self._newest = order

    def current(self) -> Order | None:
        """The pass that a state is about."""
        for order, handed, was_at_work in reversed(self._earlier):
            is_resting = was_at_work and not (self._newest is not None and self._newest.is_open)
            if order.is_open and (order.handed > handed or is_resting):
                return order
        return self._newest


def as_list(indices: Any) -> Any:
    """Indices in a form that does not depend on how they were drawn."""
    rows = as_rows(indices)
    return indices if rows is None else rows.tolist()
