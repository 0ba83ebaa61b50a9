"""Ranks that take turns at being late."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from torchshim.ddp.diagnosing.analyses.details import detail
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.matrices import Matrix, fastest, highest, mean, median, quantile
from torchshim.ddp.diagnosing.phases import Phase, worst_phase
from torchshim.ddp.diagnosing.timings import Timings

_MIN_STEPS = 8
# Some rank is always last, so only a large delay counts as late.
_FLOOR_MS = 10.0
_SHARE_OF_STEP = (0.15, 0.3)  # the range of the threshold, which rises with the noise
_NOISE_MULTIPLE = 10
_LATE_STEPS = 0.55
_ALWAYS = 0.75  # a rank that is late in this share of the late steps is a plain straggler
_CORRELATION = 0.8
_TAKES_A_TURN = 0.25  # a rank takes turns if it has this much of an even share of them


class Rotation(NamedTuple):
    ranks: list[int]
    phase: Phase
    lateness_ms: Matrix  # of each rank at each step, and zero where it is not late
    variable_ms: Matrix  # each rank's work, minus its constant lag


def _beyond_noise(timings: Timings, busy: Matrix) -> Matrix | None:
    """The lateness, if at most steps it is more than a busy machine would cause."""
    lateness = busy - median(busy)
    unhindered = quantile(busy, 0.4, axis=1) - quantile(busy, 0.1, axis=1)
    share = np.clip(_NOISE_MULTIPLE * median(unhindered) / timings.step_ms.clip(1), *_SHARE_OF_STEP)
    late = lateness > np.fmax(_FLOOR_MS, (share + timings.cpu_wait_share) * timings.step_ms)
    late &= lateness > highest(lateness) / 2
    return np.where(late, lateness, 0) if late.any(axis=0).mean() >= _LATE_STEPS else None


def _through_larger_inputs(job: Job, timings: Timings, busy: Matrix) -> Matrix | None:
    """The lateness, if it follows the size of each rank's batch. Then it is no noise."""
    lateness = np.nan_to_num(busy - mean(busy.T, np.ones(len(busy))).astype(np.float32))
    if highest(lateness).mean() < max(_FLOOR_MS / 2, _SHARE_OF_STEP[0] * timings.mean_step_ms):
        return None
    sizes = detail(job, timings, "input_bytes").astype(np.float64)
    sizes -= sizes.mean(axis=0)
    scale = np.linalg.norm(sizes) * np.linalg.norm(lateness)
    if not (sizes * lateness).sum() > _CORRELATION * scale:
        return None
    return np.where(lateness > highest(lateness) / 2, lateness, 0)


def rotation_of(job: Job, timings: Timings) -> Rotation | None:
    if len(timings.ranks) < 2 or len(timings.steps) < _MIN_STEPS:
        return None
    # A constant lag is a matter for the straggler rule, so it is subtracted here.
    constant = quantile(timings.busy - fastest(timings.busy), 1 - _ALWAYS, axis=1)
    busy = timings.busy - constant[:, None]
    if (lateness := _beyond_noise(timings, busy)) is None:
        lateness = _through_larger_inputs(job, timings, busy)
    if lateness is None:
        return None
    late = lateness > 0
    count, turns = int(late.any(axis=0).sum()), late.sum(axis=1)
    if turns.max() >= _ALWAYS * count:
        return None
    takers = turns >= _TAKES_A_TURN * count / (turns > 0).sum()
    excess = {
        name: np.where(late, times - median(times), 0).sum(axis=1)
        for name, times in timings.phases.items()
        if name != "wait"
    }
    if takers.sum() < 2 or (phase := worst_phase(timings, excess)) is None:
        return None
    ranks = np.array(timings.ranks)[takers].tolist()
    return Rotation(ranks, phase, lateness, busy)
