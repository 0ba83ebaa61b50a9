"""Ranks that take turns at being late."""

from __future__ import annotations

import numpy as np

from torchshim.ddp.diagnosing.findings import Cause, ms, name_ranks
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.matrices import fastest, highest, median, quantile
from torchshim.ddp.diagnosing.phases import worst_phase
from torchshim.ddp.diagnosing.timings import Timings

_MIN_STEPS = 8
# Some rank is always the last, so it must be so by much to count as late.
_FLOOR_MS = 10.0
_SHARE_OF_STEP = (0.15, 0.3)  # the more, the more that a rank's good steps vary
_NOISE_MULTIPLE = 10
_LATE_STEPS = 0.55
_ALWAYS = 0.75  # of the steps at which anybody is late
_TAKES_A_TURN = 0.25  # of a fair share of those steps


def find_rotation(job: Job, timings: Timings) -> Cause | None:
    if len(timings.ranks) < 2 or len(timings.steps) < _MIN_STEPS:
        return None
    # What a rank always lags by makes it a plain straggler, and is no part of this.
    constant = quantile(timings.busy - fastest(timings.busy), 1 - _ALWAYS, axis=1)
    busy = timings.busy - constant[:, None]
    lateness = busy - median(busy)
    unhindered = quantile(busy, 0.4, axis=1) - quantile(busy, 0.1, axis=1)
    share = np.clip(_NOISE_MULTIPLE * median(unhindered) / timings.step_ms.clip(1), *_SHARE_OF_STEP)
    late = lateness > np.fmax(_FLOOR_MS, (share + timings.cpu_wait_share) * timings.step_ms)
    late &= lateness > highest(lateness) / 2
    is_held_up = late.any(axis=0)
    count, turns = int(is_held_up.sum()), late.sum(axis=1)
    if count < _LATE_STEPS * len(timings.steps) or turns.max() >= _ALWAYS * count:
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
    late_ms = float(np.median(highest(lateness)[is_held_up]))
    clause = (
        f"{name_ranks(ranks).capitalize()} take turns at being late, by {ms(late_ms)} {phase.where}"
    )
    finding = job.finding(
        "rotating_straggler",
        "warning",
        ranks,
        f"{clause}. That holds up {count:,} of {len(timings.steps):,} steps, though no one rank "
        f"is always slow. Even out the work, for example by batching samples of like size. "
        f"{phase.advice}",
        phase.name,
        late_ms=round(late_ms, 3),
        late_steps=count,
        sampled_steps=len(timings.steps),
        gain_ms=round(timings.gain_ms(np.where(late, lateness, 0)), 3),
    )
    return Cause(finding, clause)
