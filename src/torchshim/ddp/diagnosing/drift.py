"""Steps that grow steadily longer."""

from __future__ import annotations

import numpy as np

from torchshim.ddp.diagnosing.findings import Cause, ms, who_does
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.matrices import Matrix, median
from torchshim.ddp.diagnosing.phases import worst_phase
from torchshim.ddp.diagnosing.timings import Timings

STRETCHES = 6
MIN_DRIFT_STEPS = 4 * STRETCHES
_FLOOR_MS = 5.0
_GROWTH = 0.15
_LARGEST_JUMP = 0.55  # of the whole rise; more is a change at one point
_LEAST_RISE = 0.04  # of the whole rise, from one stretch to the next


def _rise(times: Matrix) -> Matrix:
    first, *_, last = np.array_split(times, STRETCHES, axis=1)
    rise: Matrix = median(last, 1) - median(first, 1)
    return rise


def find_drift(job: Job, timings: Timings) -> Cause | None:
    if len(timings.steps) < MIN_DRIFT_STEPS or not timings.knows_wall_clock:
        return None
    levels = np.array([np.median(part) for part in np.array_split(timings.step_ms, STRETCHES)])
    rise, jumps = float(levels[-1] - levels[0]), np.diff(levels)
    if rise < max(_FLOOR_MS, _GROWTH * levels[0]) or jumps.max() > _LARGEST_JUMP * rise:
        return None
    if (jumps < _LEAST_RISE * rise).sum() > 1 or jumps.min() < -_LEAST_RISE * rise:
        return None
    slows = _rise(timings.busy) > rise / 2
    is_network = not slows.any()
    slows |= is_network
    excess = {
        name: _rise(times)[slows]
        for name, times in timings.phases.items()
        if is_network or name != "wait"
    }
    if (phase := worst_phase(timings, excess)) is None:
        return None
    ranks = np.array(timings.ranks)[slows].tolist()
    clause = (
        f"{who_does(ranks, 'slows', 'slow')} down steadily {phase.where}, so that a step has "
        f"grown from {ms(levels[0])} to {ms(levels[-1])}"
    )
    finding = job.finding(
        "drift",
        "warning",
        ranks,
        f"{clause}. Look for something that grows with the run, such as a list of tensors that "
        "keep their graphs, a log that is rewritten or memory that is running out; or for a device "
        "that is heating up.",
        phase.name,
        first_ms=round(float(levels[0]), 3),
        last_ms=round(float(levels[-1]), 3),
        gain_ms=round(float(levels.mean() - levels[0]), 3),
    )
    return Cause(finding, clause)
