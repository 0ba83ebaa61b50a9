"""Which ranks keep the others waiting, and in which phase."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchshim.ddp.diagnosing.findings import Finding, name_ranks
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.timings import Matrix, Timings, ignoring_gaps
from torchshim.ddp.snapshot import context_of

# A step is slow if its excess passes all three.
_FLOOR_MS = 5.0
_SHARE_OF_STEP = 0.1
_NOISE_MULTIPLE = 4.0

# A rank is slow if such steps are dense in a stretch or scattered widely, and not by chance.
_MIN_SLOW_STEPS = 5
_SHORTEST_STRETCH = 8
_DENSE_SHARE = 0.75  # of a stretch of steps
_SCATTERED_SHARE = 0.2  # of the whole run
_FALSE_ALARM_RATE = 0.002
_CALM_RATE = 0.3
_LEAST_USUAL_RATE = 0.02

_ADVICE = {
    "input": "Look at data loading there (storage, workers, CPU share), and at whatever else it "
    "does between steps, such as logging, the optimizer or no_sync steps.",
    "forward": "Look for larger batches or longer sequences there, or a busy or throttled device.",
    "backward": "Look at the loss and any gradient hooks there, or for a busy or throttled device.",
}


class _Slowness(NamedTuple):
    phase: str
    slow: Matrix
    excess_ms: float
    own_ms: float
    baseline_ms: float

    @property
    def lost_ms(self) -> float:
        return self.excess_ms * int(self.slow.sum())


def _baseline(times: Matrix) -> Matrix:
    """A fast rank's time at each step, so that even a slow majority stands out."""
    ordered = np.sort(times, axis=0)  # NaN comes last
    fast: Matrix = ordered[(~np.isnan(times)).sum(axis=0) // 32, np.arange(times.shape[1])]
    return fast


def _is_beyond_chance(count: int, samples: int, usual_rate: float, tries: int) -> bool:
    """Chernoff's bound on so many slow steps turning up anywhere, were all ranks alike."""
    rate = min(count / samples, 1 - 1e-9)
    if rate <= usual_rate:
        return False
    surprise = rate * math.log(rate / usual_rate) + (1 - rate) * math.log(
        (1 - rate) / (1 - usual_rate)
    )
    return tries * math.exp(-samples * surprise) < _FALSE_ALARM_RATE


def _is_persistent(slow: Matrix, usual_rate: float, ranks: int) -> bool:
    count, samples = int(slow.sum()), len(slow)
    if samples < _SHORTEST_STRETCH:
        return count >= max(2, _DENSE_SHARE * samples)
    if count >= max(_MIN_SLOW_STEPS, _SCATTERED_SHARE * samples) and _is_beyond_chance(
        count, samples, usual_rate, ranks
    ):
        return True
    totals = np.concatenate([[0], np.cumsum(slow)])
    window = max(_SHORTEST_STRETCH, samples // 50)
    while window <= samples:
        most = int((totals[window:] - totals[:-window]).max())
        if most >= _DENSE_SHARE * window and _is_beyond_chance(
            most, window, usual_rate, ranks * samples
        ):
            return True
        window *= 2
    return False


def _slow_rows(phase: str, times: Matrix, step_ms: float) -> dict[int, _Slowness]:
    baseline = _baseline(times)
    excess = times - baseline
    deviation = np.abs(times - ignoring_gaps(np.nanmedian, times, 1)[:, None])
    # Taken from the calmer half of the ranks, or a straggler would hide in its own noise.
    noise = np.sort(ignoring_gaps(np.nanmedian, deviation, 1))[(len(times) - 1) // 2]
    slow = excess > np.fmax(max(_FLOOR_MS, _SHARE_OF_STEP * step_ms), _NOISE_MULTIPLE * noise)
    sampled = ~np.isnan(times)
    rates = np.sort(slow.sum(axis=1) / sampled.sum(axis=1).clip(1))
    calm = rates[rates <= max(rates[0], _CALM_RATE)]
    usual_rate = max(float(calm[(len(calm) - 1) // 2]), _LEAST_USUAL_RATE)
    return {
        row: _Slowness(
            phase, steps, *(float(np.median(m[steps])) for m in (excess[row], times[row], baseline))
        )
        for row, steps in enumerate(slow)
        if _is_persistent(steps[sampled[row]], usual_rate, len(times))
    }


def _waits_in_tree(rank: int, late: int) -> bool:
    """gloo broadcasts down a binomial tree, where a late rank holds up its parent and subtree."""
    level = 1 << late.bit_length()
    return rank % level == late or rank == late - level // 2


def _may_wait_for_buffers(job: Job, ranks: list[int], late: list[int], inflated: Matrix) -> Matrix:
    first = next(iter(job.latest.values()))
    known = (
        False
        if first.broadcast_buffers is False and not first.has_sync_bn
        else context_of(first).syncs_buffers
    )
    punctual = [row for row, rank in enumerate(ranks) if rank not in late]
    if known is None and 2 * inflated[punctual].sum() < len(punctual):
        return np.array([any(_waits_in_tree(rank, other) for other in late) for rank in ranks])
    return np.full(len(ranks), known is not False)


def _own_forward(
    job: Job, ranks: list[int], forward: Matrix, start: Matrix, late: list[int]
) -> Matrix:
    """With buffers, such as batch norm's, a punctual rank waits for late ones inside `forward`."""
    lead = ignoring_gaps(np.nanmax, start, 0) - start
    waiting = np.minimum(lead, forward - _baseline(forward)).clip(0)
    inflated = np.nansum(waiting, axis=1) > np.nansum(lead, axis=1) / 2
    own: Matrix = forward - waiting * _may_wait_for_buffers(job, ranks, late, inflated)[:, None]
    return own


def find_stragglers(job: Job, timings: Timings) -> Iterator[Finding]:
    chosen = timings.steady & ((~np.isnan(timings.total)).sum(axis=0) >= 2)
    if chosen.sum() < 2:
        return
    steps, start = timings.steps[chosen], timings.input[:, chosen]
    busy = (timings.total - timings.wait)[:, chosen]
    step_ms = float(np.median(_baseline(busy) + _baseline(timings.wait[:, chosen])))
    by_input = _slow_rows("input", start, step_ms)
    late = [timings.ranks[row] for row in by_input]
    forward = _own_forward(job, timings.ranks, timings.forward[:, chosen], start, late)
    others = (
        _slow_rows("forward", forward, step_ms),
        _slow_rows("backward", timings.backward[:, chosen], step_ms),
    )
    candidates = [item for found in (by_input, *others) for item in found.items()]
    # A rank that is slow in several phases is reported under its worst.
    worst = {
        timings.ranks[row]: slowness
        for row, slowness in sorted(candidates, key=lambda c: c[1].lost_ms)
    }
    for phase, advice in _ADVICE.items():
        group = {
            rank: slowness for rank, slowness in sorted(worst.items()) if slowness.phase == phase
        }
        if not group:
            continue
        leader = max(group.values(), key=lambda slowness: slowness.lost_ms)
        first_step, count = int(steps[leader.slow][0]), int(leader.slow.sum())
        verb = "takes" if len(group) == 1 else "take up to"
        what = "to get its input" if phase == "input" else f"in the {phase} pass"
        yield job.finding(
            "straggler",
            "warning",
            group,
            f"{name_ranks(group).capitalize()} {verb} {leader.excess_ms:.1f} ms longer {what} "
            f"than the fast ranks ({leader.own_ms:.1f} ms against {leader.baseline_ms:.1f} ms), "
            f"in {count} of {len(steps)} sampled steps from step {first_step} on, and the others "
            f"wait. {advice}",
            phase,
            excess_ms={str(rank): round(slowness.excess_ms, 3) for rank, slowness in group.items()},
            fast_rank_ms=round(leader.baseline_ms, 3),
            slow_steps=count,
            sampled_steps=len(steps),
            first_slow_step=first_step,
        )
