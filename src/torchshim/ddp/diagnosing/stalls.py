"""Rare long steps, as from a checkpoint, a garbage collection or one rank's evaluation."""

from __future__ import annotations

import statistics
from typing import NamedTuple

import numpy as np

from torchshim.ddp.diagnosing.findings import Cause, ms, who_does
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.matrices import Matrix, highest, lowest, median
from torchshim.ddp.diagnosing.phases import worst_phase
from torchshim.ddp.diagnosing.timings import Timings
from torchshim.ddp.recording.stacks import described

_MIN_STEPS = 10
# A step is long if its excess passes all three.
_FLOOR_MS = 15.0
_SHARE_OF_STEP = 0.5
_NOISE_MULTIPLE = 6.0
# More long steps in a row are a slow spell.
_LONGEST_STRETCH = 3
_LONGEST_RECURRING_STRETCH = 12

_SHARE_OF_RUN = 0.1
_RARE = 0.3  # of the steps, for any one rank
_REGULAR = 0.75  # of the intervals
# A busy machine pauses any job now and then, so stalls without a rhythm must be heavier.
_IRREGULAR_EACH_MS = 100.0
_IRREGULAR_TOTAL_MS = 800.0


class LongSteps(NamedTuple):
    is_long: Matrix
    is_evaluation: Matrix  # on every rank, which is work and no fault
    excess_ms: Matrix


def _outside_stretches(is_long: Matrix) -> Matrix:
    spell = np.cumsum(np.diff(is_long, prepend=False))
    lengths = np.bincount(spell)[spell]
    short: Matrix = is_long & (lengths <= _LONGEST_STRETCH)
    longer = is_long & ~short & (lengths <= _LONGEST_RECURRING_STRETCH)
    return short | longer if len(np.unique(spell[longer])) > 1 else short


def _beginnings(steps: Matrix) -> Matrix:
    """Of the stretches of consecutive steps."""
    first: Matrix = steps[np.diff(steps, prepend=steps[:1] - 2) > 1]
    return first


def long_steps(timings: Timings) -> LongSteps:
    typical = float(np.median(timings.step_ms))
    excess = timings.step_ms - typical
    noise = float(np.median(np.abs(excess)))
    least = max(_FLOOR_MS, _SHARE_OF_STEP * typical, _NOISE_MULTIPLE * noise)
    evaluation = timings.of("evaluation")
    is_evaluation = lowest(evaluation - 2 * median(evaluation, 1)[:, None]) > 0
    is_long = _outside_stretches(excess > least) & timings.is_every_step
    return LongSteps(is_long, is_evaluation, np.where(is_long, excess, 0))


def _period(steps: Matrix, run: Matrix) -> int | None:
    if len(steps := _beginnings(steps)) < 2:
        return None
    intervals, counts = np.unique(np.diff(steps), return_counts=True)
    period = int(intervals[counts.argmax()])
    on_the_beat = np.bincount(np.unique(steps % period, return_inverse=True)[1]).max()
    beats = (run[-1] - run[0] + 1) // period
    is_regular = counts.max() >= _REGULAR * (len(steps) - 1) and len(steps) > 3
    return period if is_regular or on_the_beat >= _REGULAR * max(len(steps), beats) else None


def _excesses(timings: Timings, long: LongSteps) -> tuple[dict[str, Matrix], Matrix]:
    """Of the long steps: each rank's excess by phase, and the step's."""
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


def find_stall(job: Job, timings: Timings, long: LongSteps) -> tuple[Cause | None, Matrix]:
    """Also gives the steps that stalled, which are kept from the other rules."""
    stalled = np.zeros(len(timings.steps), bool)
    if len(timings.steps) < _MIN_STEPS or not long.is_long.any():
        return None, stalled
    excess, cost = _excesses(timings, long)
    # The stalls that matter are of like size. Much smaller ones would blur their ranks and period.
    ordered = np.sort(cost)
    typical = float(
        ordered[np.searchsorted(np.cumsum(ordered), cost.sum() / 2).clip(0, len(cost) - 1)]
    )
    kept = cost > typical / 4
    lost, run_ms = float(cost[kept].sum()), float(timings.step_ms.sum())
    if lost <= _SHARE_OF_RUN * run_ms:
        return None, stalled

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
    periods = {_period(steps[stalls[row]], timings.steps) for row in rows}
    period = _period(steps[kept], timings.steps) or (periods.pop() if len(periods) == 1 else None)
    count, long_count = len(_beginnings(steps[kept])), int(kept.sum())
    is_heavy = typical >= _IRREGULAR_EACH_MS and lost >= _IRREGULAR_TOTAL_MS
    if stalls.sum(axis=1).max() > _RARE * len(timings.steps) and len(rows) < len(timings.ranks):
        return None, stalled
    if not is_heavy and (period is None or count < 3):
        return None, stalled

    stalled[np.flatnonzero(long.is_long)[kept]] = True
    phase = worst_phase(timings, {name: times * stalls for name, times in excess.items()})
    if phase is None:
        return None, stalled
    ranks = [timings.ranks[row] for row in rows]
    when = f"every {period:,} steps" if period else f"{count:,} times" if count > 1 else "once"
    if period and len(ranks) > 1 and stalls[rows].sum() == long_count:
        when = f"in turn, one {when}"
    stretch = f" in each of {round(long_count / count)} steps" * (long_count >= 2 * count)
    clause = (
        f"{who_does(ranks, 'stalls', 'stall')} {when}, for {ms(typical)}{stretch} {phase.where}"
    )
    is_shared = stalls.sum() > 0.75 * long_count * len(timings.ranks)
    may_be_evaluation = is_shared and not timings.is_timeline and phase.name == "input"
    finding = job.finding(
        "stall",
        "info" if may_be_evaluation else "warning",
        ranks,
        f"{clause}, as at step {steps[kept][0]}. That is {lost / run_ms:.0%} of the run."
        f"{_place(job, ranks, typical)} {phase.advice}",
        phase.name,
        period=period,
        stalls=count,
        stall_ms=round(typical, 3),
        first_step=int(steps[kept][0]),
        share=round(lost / run_ms, 4),
        gain_ms=round(lost / len(timings.steps), 3),
    )
    return Cause(finding, clause), stalled


def _place(job: Job, ranks: list[int], stall_ms: float) -> str:
    """Where the watchdog mostly found those ranks standing still, if it did."""
    places = [
        described(note.where)
        for rank in ranks
        for history in job.ranks[rank].histories
        for note in history.notes
        if note.where and note.phase != "wait" and note.done > 1
        if 0 < note.still_s * 1000 <= 2 * stall_ms
    ]
    return f" It was seen standing at {statistics.mode(places)}." if places else ""
