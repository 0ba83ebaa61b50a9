"""Ranks that keep the others waiting, and the phase in which they are slow."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from torchshim.ddp.diagnosing.analyses.details import has_larger_inputs
from torchshim.ddp.diagnosing.analyses.lines import blame
from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.findings import ms, who_does
from torchshim.ddp.diagnosing.matrices import Matrix, fastest, highest, lowest, median
from torchshim.ddp.diagnosing.phases import phase_named
from torchshim.ddp.diagnosing.rules.advice import EVEN_OUT, SHARE_EVALUATION, advice_for, at
from torchshim.ddp.diagnosing.rules.rule import Claim, Rule, at_same_line
from torchshim.ddp.diagnosing.timings import Timings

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

# Slow ranks are reported if they cost that share of the run, or are slow for that many steps.
_LEAST_GAIN = 0.06
_LONG_SPELL = 100

_PARTS = {
    "input": ("other", "data"),
    "forward": ("forward", "evaluation"),
    "backward": ("backward",),
    "optimizer": ("optimizer",),
}


class _Slowness(NamedTuple):
    phase: str
    slow: Matrix
    excess: Matrix
    own_ms: float
    baseline_ms: float

    @property
    def excess_ms(self) -> float:
        return float(np.median(self.excess[self.slow]))

    @property
    def lost_ms(self) -> float:
        return self.excess_ms * int(self.slow.sum())


def _is_beyond_chance(count: int, samples: int, usual_rate: float, tries: int) -> bool:
    """Whether so many slow steps would be unlikely if all ranks were alike (Chernoff's bound)."""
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


def _slow_rows(phase: str, timings: Timings, step_ms: float) -> dict[int, _Slowness]:
    times = timings.of(*_PARTS[phase])
    baseline = fastest(times)
    excess = times - baseline
    # Take the median over the ranks, or a straggler's own noise would raise its threshold.
    noise = median(median(np.abs(times - median(times, 1)[:, None]), 1))
    # Ranks that share cores differ by about the time that each waits for a core.
    work_ms = max(float(np.median(lowest(timings.busy))), _FLOOR_MS)
    sharing = (
        timings.cpu_wait_share * timings.mean_step_ms * min(1.5, 6 * np.median(baseline) / work_ms)
    )
    least = max(_FLOOR_MS, _SHARE_OF_STEP * step_ms, sharing)
    slow = excess > np.fmax(least, _NOISE_MULTIPLE * noise)
    if timings.is_timeline:  # a rank that makes the time up elsewhere holds nobody up
        slow &= excess < 2 * highest(timings.phases["wait"])
    sampled = ~np.isnan(times)
    rates = np.sort(slow.sum(axis=1) / sampled.sum(axis=1).clip(1))
    calm = rates[rates <= max(rates[0], _CALM_RATE)]
    usual_rate = max(float(calm[(len(calm) - 1) // 2]), _LEAST_USUAL_RATE)
    return {
        row: _Slowness(
            phase,
            steps,
            excess[row].copy(),
            float(np.median(times[row, steps])),
            float(np.median(baseline[steps])),
        )
        for row, steps in enumerate(slow)
        if _is_persistent(steps[sampled[row]], usual_rate, len(times))
    }


def _excess_of(timings: Timings, slow_rows: Iterable[tuple[int, _Slowness]]) -> Matrix:
    excess = np.zeros_like(timings.busy)
    for row, slowness in slow_rows:
        excess[row, slowness.slow] += slowness.excess[slowness.slow]
    return excess


def _holds_the_job_up(timings: Timings, excess: Matrix, step_ms: float) -> bool:
    """Ranks that share CPU cores are each slow somewhere, without making the step any longer."""
    affected = int(excess.any(axis=0).sum())
    gain_ms = timings.gain_ms(excess)
    if gain_ms * len(timings.steps) < affected * max(_FLOOR_MS, _SHARE_OF_STEP * step_ms) * 0.75:
        return False
    return gain_ms >= _LEAST_GAIN * step_ms or affected >= _LONG_SPELL


def _claim(case: Case, timings: Timings, phase: str, group: dict[int, _Slowness]) -> Claim:
    row, leader = max(group.items(), key=lambda entry: entry[1].lost_ms)
    first_step, count = int(timings.steps[leader.slow][0]), int(leader.slow.sum())

    def excess_in(part: str) -> float:
        times = timings.of(part)[:, leader.slow]
        return float(np.nansum(times[row] - lowest(times)))

    named = phase_named(timings, max(_PARTS[phase], key=excess_in))
    saved = _excess_of(timings, group.items())
    slow = saved > 0
    blamed = blame(case.job, timings, slow, [named.part], float(saved[slow].mean()))
    is_uneven = named.part != "other" and has_larger_inputs(case.job, timings, slow)
    if is_uneven or named.part in ("forward", "backward"):
        # More work, or a slower device, lengthens both passes, even if only one passes the
        # threshold.
        work = timings.busy if is_uneven else timings.of("forward", "backward")
        saved = np.fmax(saved, np.where(slow, work - fastest(work), 0))
    advice, is_shared = advice_for(named, blamed), not blamed.is_gc
    if is_shared and is_uneven:
        advice = f"Its batches are larger than the other ranks'. {EVEN_OUT}"
    elif is_shared and named.part == "evaluation":
        advice = SHARE_EVALUATION
    else:
        is_shared = False
    if named.part == "data" and not is_shared:
        advice += " If the loaders prefetch, the others may be only just fast enough."
    if timings.knows_wall_clock and not timings.is_every_step:
        advice += " Other ranks may be late at the steps that were not sampled."
    ranks = [timings.ranks[row] for row in group]
    return Claim(
        "warning",
        ranks,
        f"{who_does(ranks, 'takes', 'take up to')} {ms(leader.excess_ms)} longer than the fast "
        f"ranks {at(named, blamed)}",
        f"That is {ms(leader.own_ms)} against {ms(leader.baseline_ms)}, in {count:,} of "
        f"{len(timings.steps):,} timed steps from step {first_step} on, and the others wait. "
        f"{advice}",
        {
            "excess_ms": {str(timings.ranks[r]): round(s.excess_ms, 3) for r, s in group.items()},
            "fast_rank_ms": round(leader.baseline_ms, 3),
            "slow_steps": count,
            "sampled_steps": len(timings.steps),
            "first_slow_step": first_step,
        },
        phase=phase,
        where=blamed.where,
        cause="gc" if blamed.is_gc else "uneven_work" if is_shared else None,
        gain_ms=timings.gain_if_shared_ms(saved)
        if is_shared
        else timings.gain_ms(saved * blamed.share),
        is_limit=phase == "input" and not is_shared,
    )


def _stragglers(case: Case, timings: Timings, explained: list[int]) -> Iterator[Claim]:
    """`explained` are the ranks that are late in some other pattern."""
    timings = timings.at((~np.isnan(timings.busy)).sum(axis=0) >= 2)
    if len(timings.steps) < 2:
        return
    step_ms = float(np.median(fastest(timings.busy) + fastest(timings.phases["wait"])))
    candidates = [
        (row, slowness)
        for phase, parts in _PARTS.items()
        if not timings.phases.keys().isdisjoint(parts)
        for row, slowness in _slow_rows(phase, timings, step_ms).items()
        if timings.ranks[row] not in explained
    ]
    if not _holds_the_job_up(timings, _excess_of(timings, candidates), step_ms):
        return
    # A rank that is slow in several phases is reported under its worst.
    worst = dict(sorted(candidates, key=lambda candidate: candidate[1].lost_ms))
    for phase in _PARTS:
        if group := {row: worst[row] for row in sorted(worst) if worst[row].phase == phase}:
            yield _claim(case, timings, phase, group)


def find(case: Case) -> Iterator[Claim]:
    if case.usual is None or case.before_drift is None:
        return
    drifting = np.array(case.usual.ranks)[case.drift.slows].tolist() if case.drift else []
    rotating = case.rotation.ranks if case.rotation else []
    claims = list(_stragglers(case, case.usual, drifting + rotating))
    if drifting and not claims and not rotating:
        # A rank that is late from the start has a fault of its own, whatever drifts.
        claims = [c for c in _stragglers(case, case.before_drift, []) if c.ranks != drifting]
    yield from claims


RULE = Rule("straggler", find, supersedes={"slow_line": at_same_line})
