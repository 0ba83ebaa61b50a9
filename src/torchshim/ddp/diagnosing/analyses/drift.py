"""Steps that grow steadily longer."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from torchshim.ddp.diagnosing.matrices import Matrix, highest, median
from torchshim.ddp.diagnosing.phases import Phase, worst_phase
from torchshim.ddp.diagnosing.timings import Timings

STRETCHES = 6
MIN_DRIFT_STEPS = 4 * STRETCHES
_FLOOR_MS = 5.0
_GROWTH = 0.15
_LARGEST_JUMP = 0.55  # of the whole rise; a larger jump is a one-time change, not drift
_LEAST_RISE = 0.04  # of the whole rise, from one stretch to the next


class Drift(NamedTuple):
    slows: Matrix  # for each rank
    phase: Phase
    levels_ms: Matrix  # the median step of each stretch


def _rise(times: Matrix) -> Matrix:
    first, *_, last = np.array_split(times, STRETCHES, axis=1)
    rise: Matrix = median(last, 1) - median(first, 1)
    return rise


def _steady_levels(step_ms: Matrix) -> Matrix | None:
    levels = np.array([np.median(part) for part in np.array_split(step_ms, STRETCHES)])
    rise, jumps = float(levels[-1] - levels[0]), np.diff(levels)
    if not rise >= max(_FLOOR_MS, _GROWTH * levels[0]) or jumps.max() > _LARGEST_JUMP * rise:
        return None
    is_uneven = (jumps < _LEAST_RISE * rise).sum() > 1 or jumps.min() < -_LEAST_RISE * rise
    return None if is_uneven else levels


def drift_of(timings: Timings) -> Drift | None:
    if len(timings.steps) < MIN_DRIFT_STEPS or not timings.knows_wall_clock:
        return None
    if (levels := _steady_levels(timings.step_ms)) is None:
        # Uneven waits for the network can hide a steady rise in the ranks' own work.
        work = highest(timings.busy)
        levels = _steady_levels(work + np.median(timings.step_ms - work))
        if levels is None or _rise(timings.step_ms[None])[0] < (levels[-1] - levels[0]) / 2:
            return None
    slows = _rise(timings.busy) > (levels[-1] - levels[0]) / 2
    is_network = not slows.any()
    slows |= is_network
    excess = {
        name: _rise(times)[slows]
        for name, times in timings.phases.items()
        if is_network or name != "wait"
    }
    phase = worst_phase(timings, excess)
    return None if phase is None else Drift(slows, phase, levels)
