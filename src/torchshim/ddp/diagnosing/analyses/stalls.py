"""Rare long steps, as from a checkpoint, a garbage collection or one rank's evaluation."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from torchshim.ddp.diagnosing.analyses.details import detail
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.matrices import Matrix, highest, lowest, median
from torchshim.ddp.diagnosing.phases import Phase, worst_phase
from torchshim.ddp.diagnosing.timings import Timings

_MIN_STEPS = 10
# A step is long if its excess passes all three.
_FLOOR_MS = 15.0
_SHARE_OF_STEP = 0.5
_NOISE_MULTIPLE = 6.0
# More long steps in a row than this are a slow period, not a stall.
_LONGEST_STRETCH = 3
_LONGEST_RECURRING_STRETCH = 12

SHARE_OF_RUN = 0.1
_RARE = 0.3  # of the steps, for any one rank
_REGULAR = 0.75  # of the intervals
# A busy machine pauses any job now and then, so irregular stalls must be longer to count.
_IRREGULAR_EACH_MS = 100.0
_IRREGULAR_TOTAL_MS = 800.0


class LongSteps(NamedTuple):
    is_long: Matrix
    is_evaluation: Matrix  # steps in which every rank evaluates, which is not a fault
    excess_ms: Matrix


class Stalls(NamedTuple):
    steps: Matrix  # for each step, whether it stalled
    cells: Matrix  # for each rank and step, whether that rank caused the stall
    own_ms: Matrix  # each rank's extra work, at the steps of `cells`
    ranks: list[int]
    phase: Phase | None  # None if the stalls are in another model
    period: int | None
    times: int
    typical_ms: float
    lost_ms: float


def is_heavy(typical_ms: float, lost_ms: float) -> bool:
    return typical_ms >= _IRREGULAR_EACH_MS and lost_ms >= _IRREGULAR_TOTAL_MS


def least_excess_ms(timings: Timings) -> float:
    typical = float(np.median(timings.step_ms))
    noise = float(np.median(np.abs(timings.step_ms - typical)))
    return max(_FLOOR_MS, _SHARE_OF_STEP * typical, _NOISE_MULTIPLE * noise)


def _outside_stretches(is_long: Matrix) -> Matrix:
    spell = np.cumsum(np.diff(is_long, prepend=False))
    lengths = np.bincount(spell)[spell]
    short: Matrix = is_long & (lengths <= _LONGEST_STRETCH)
    longer = is_long & ~short & (lengths <= _LONGEST_RECURRING_STRETCH)
    return short | longer if len(np.unique(spell[longer])) > 1 else short


def _beginnings(steps: Matrix) -> Matrix:
    """The first step of each run of consecutive steps."""
    first: Matrix = steps[np.diff(steps, prepend=steps[:1] - 2) > 1]
    return first


def long_steps(job: Job, timings: Timings) -> LongSteps:
    excess = timings.step_ms - float(np.median(timings.step_ms))
    evaluation = timings.of("evaluation")
    is_evaluation = lowest(evaluation - 2 * median(evaluation, 1)[:, None]) > 0
    # A step with more backward passes than usual is not a stall. A GAN may, for example, train its
    # generator in one step of five.
    backwards = detail(job, timings, "backwards")
    trains_more = lowest(backwards - median(backwards, 1)[:, None]) > 0
    is_long = _outside_stretches((excess > least_excess_ms(timings)) & ~trains_more)
    is_long &= timings.is_every_step
    return LongSteps(is_long, is_evaluation, np.where(is_long, excess, 0))


def period_of(steps: Matrix, run: Matrix) -> int | None:
    if len(steps := _beginnings(steps)) < 2:
        return None
    intervals, counts = np.unique(np.diff(steps), return_counts=True)
    period = int(intervals[counts.argmax()])
    on_the_beat = np.bincount(np.unique(steps % period, return_inverse=True)[1]).max()
    beats = (run[-1] - run[0] + 1) // period
    is_regular = counts.max() >= _REGULAR * (len(steps) - 1) and len(steps) > 3
    return period if is_regular or on_the_beat >= _REGULAR * max(len(steps), beats) else None


def _excesses(timings: Timings, long: LongSteps) -> tuple[dict[str, Matrix], Matrix]:
    """For the long steps: each rank's extra time by phase, and each step's extra time."""
    excess = {
        name: times[:, long.is_long] - median(times, 1)[:, None]
        for name, times in timings.phases.items()
    }
    cost, evaluating = long.excess_ms[long.is_long], long.is_evaluation[long.is_long]
    # Where all evaluate, only what one rank does on top of that counts, such as saving.
    for name, times in excess.items():
        times[:, evaluating] -= lowest(times)[evaluating]
        times[:, evaluating] *= name not in ("evaluation", "data", "wait")
    on_top = highest(np.sum(list(excess.values()), axis=0))
    return excess, np.where(evaluating, on_top * (on_top > cost / 4), cost)


def stalls_of(job: Job, timings: Timings, long: LongSteps) -> Stalls | None:
    if len(timings.steps) < _MIN_STEPS or not long.is_long.any():
        return None
    excess, cost = _excesses(timings, long)
    # The stalls that matter are similar in size. Much smaller ones would blur their ranks and
    # period.
    ordered = np.sort(cost)
    typical = float(
        ordered[np.searchsorted(np.cumsum(ordered), cost.sum() / 2).clip(0, len(cost) - 1)]
    )
    kept = cost > typical / 4
    lost, run_ms = float(cost[kept].sum()), float(timings.step_ms.sum())
    if lost <= SHARE_OF_RUN * run_ms:
        return None

    own = np.sum([times for name, times in excess.items() if name != "wait"], axis=0)
    stalls = (own > cost / 2) & kept
    is_network = ~stalls.any(axis=0) & kept
    if cost[is_network].sum() > lost / 2:
        stalls = np.broadcast_to(is_network, stalls.shape)
    else:
        del excess["wait"]
    blame = (stalls * cost).sum(axis=1)
    rows = np.flatnonzero(blame >= blame.max() / 5)
    steps = timings.steps[long.is_long]
    periods = {period_of(steps[stalls[row]], timings.steps) for row in rows}
    period = period_of(steps[kept], timings.steps) or (periods.pop() if len(periods) == 1 else None)
    count = len(_beginnings(steps[kept]))
    if stalls.sum(axis=1).max() > _RARE * len(timings.steps) and len(rows) < len(timings.ranks):
        return None
    # Pauses that were measured in the garbage collector count even if they are irregular.
    gc_ms = float(highest(detail(job, timings, "gc")[:, long.is_long])[kept].sum()) / 1000
    if not is_heavy(typical, lost) and (count < 3 or (period is None and gc_ms < lost / 2)):
        return None

    # Occasional delays of other ranks have another cause, and must not count toward the gain.
    stalls = stalls & np.isin(np.arange(len(stalls)), rows)[:, None]
    stalled = np.zeros(len(timings.steps), bool)
    stalled[np.flatnonzero(long.is_long)[kept]] = True
    kept &= stalls.any(axis=0)
    count, lost = len(_beginnings(steps[kept])), float(cost[kept].sum())
    cells = np.zeros(timings.phases["wait"].shape, bool)
    cells[:, long.is_long] = stalls
    phase = worst_phase(timings, {name: times * stalls for name, times in excess.items()})
    ranks = [timings.ranks[row] for row in rows]
    return Stalls(stalled, cells, own[:, kept], ranks, phase, period, count, typical, lost)
