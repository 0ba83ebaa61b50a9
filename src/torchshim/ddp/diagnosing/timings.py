"""Each rank's time by phase and step, from durations on its own clock only."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchshim.ddp.diagnosing.matrices import Matrix, highest, mean

SHARES = {
    "data": ("data",),
    "forward": ("forward", "others_forward"),
    "backward": ("backward", "others_backward"),
    "wait": ("wait",),
    "optimizer": ("optimizer",),
    "evaluation": ("evaluation",),
    "other": ("other",),
}
"""The parts of the wall clock. Each includes the time of the process's other models."""

_BUCKET_REBUILD_STEPS = 2
_LONG_WARM_UP_STEPS = 10


@dataclass(frozen=True, eq=False)
class Timings:
    """Matrices of ranks by steps, in ms, by the names in `STEP_TIMES`. An absent one is zero."""

    ranks: list[int]
    steps: Matrix
    phases: dict[str, Matrix]
    weights: Matrix  # how many steps of the run each one stands for
    is_timeline: bool = False  # timed by a recorder, rather than derived from DDP's maps
    knows_wall_clock: bool = False
    micro_steps: int | None = None
    cpu_wait_share: float = 0  # the share of the time that ranks wait for a CPU core
    rows: Matrix | None = None  # the numbers of each step's first and last row in a recording

    def of(self, *names: str) -> Matrix:
        found = [self.phases[name] for name in names if name in self.phases]
        if not found:
            return self.phases["forward"] * 0
        total: Matrix = functools.reduce(np.add, found)
        return total

    @functools.cached_property
    def busy(self) -> Matrix:
        """All but the time in which a rank waits for the others or the network."""
        return self.of(*(name for name in self.phases if name != "wait"))

    @functools.cached_property
    def step_ms(self) -> Matrix:
        """The ranks leave each all-reduce together, so they agree on this."""
        total = self.busy + self.phases["wait"]
        return mean(total.T, np.ones(len(total)))

    @functools.cached_property
    def mean_step_ms(self) -> float:
        return float(mean(self.step_ms, self.weights))

    @property
    def is_every_step(self) -> bool:
        return self.knows_wall_clock and bool(np.median(self.weights) == 1)

    def at(self, columns: Any) -> Timings:
        if isinstance(columns, np.ndarray) and columns.dtype == bool and columns.all():
            return self
        phases = {name: times[:, columns] for name, times in self.phases.items()}
        rows = None if self.rows is None else self.rows[:, columns]
        steps, weights = self.steps[columns], self.weights[columns]
        return dataclasses.replace(self, steps=steps, phases=phases, weights=weights, rows=rows)

    @functools.cached_property
    def steady(self) -> Timings:
        """The steps after the warm-up."""
        is_long = (self.steps > _LONG_WARM_UP_STEPS).sum() >= 2 * _LONG_WARM_UP_STEPS
        last = _LONG_WARM_UP_STEPS if is_long else _BUCKET_REBUILD_STEPS
        return self.at(slice(int(np.searchsorted(self.steps, last, "right")), None))

    @functools.cached_property
    def rank_means(self) -> dict[int, dict[str, float]]:
        """Each rank's mean of each of the `SHARES`."""
        means = {share: mean(self.of(*names), self.weights) for share, names in SHARES.items()}
        return {
            rank: {share: float(times[row]) for share, times in means.items()}
            for row, rank in enumerate(self.ranks)
            if not np.isnan(means["forward"][row])
        }

    def gain_ms(self, saved: Matrix) -> float:
        """How much shorter the mean step would be if the ranks were spared that time."""
        sooner = highest(self.busy) - highest(self.busy - saved)
        # Early samples are dense and late ones sparse, but each shows one step.
        return float(np.nanmean(sooner))

    def gain_if_shared_ms(self, moved: Matrix) -> float:
        """Like `gain_ms`, if that work were spread evenly over all ranks instead of removed."""
        return self.gain_ms(moved - np.nansum(moved, axis=0) / len(moved))
