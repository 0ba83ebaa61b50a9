"""Jobs in which every rank spends most of a step on input."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from torchshim.ddp.diagnosing.analyses.details import detail
from torchshim.ddp.diagnosing.analyses.lines import Blame, costliest_line
from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.findings import ms
from torchshim.ddp.diagnosing.matrices import lowest
from torchshim.ddp.diagnosing.phases import phase_named
from torchshim.ddp.diagnosing.rules.advice import advice_for, at, every_rank
from torchshim.ddp.diagnosing.rules.rule import Claim, Rule
from torchshim.ddp.diagnosing.timings import Timings

_PREPARE_AHEAD = (
    "If that line prepares the batches, do it ahead of time, as a DataLoader's workers do. "
    "Otherwise make it faster, or run it less often."
)
_OUR_LOADER = (
    "Its dataset only reads memory, so torchshim.DataLoader would make the same batches whole, "
    "without Python's work for each row: import it in the place of torch's."
)


def _may_accumulate(timings: Timings, between_ms: float) -> bool:
    """Whether the gap fits a whole number of no_sync micro-steps, which DDP's maps do not time."""
    if timings.is_timeline:
        return False
    computations = between_ms / float(np.median(lowest(timings.of("forward", "backward"))))
    return 0.97 <= computations / max(1, int(computations / 0.97)) <= 1.08


def find(case: Case) -> Iterator[Claim]:
    times, timings = case.input_times, case.before_drift
    if times is None or timings is None or not times.is_bound:
        return
    data_ms, other_ms, step_ms = times[:3]
    shared_ms = data_ms + other_ms
    phase = phase_named(timings, "data" if data_ms > other_ms else "other")
    own = {s: t for s, t in times.sites.items() if s.phase == phase.part and times.may_be_input(s)}
    line = costliest_line(own)
    blamed = Blame(line, bool(detail(case.job, timings, "gc").mean() / 1000 > shared_ms / 2))
    advice, gain_ms = advice_for(phase, blamed), shared_ms
    if line is not None:
        gain_ms = data_ms if phase.part == "data" else line.ms
        advice = _PREPARE_AHEAD if phase.part == "other" and not blamed.is_gc else advice
    if sum(ms for site, ms in own.items() if site.could_be_native) > sum(own.values()) / 2:
        advice = advice if blamed.is_gc else _OUR_LOADER
    # Only the wait for a loader is known to be input. Other code may be part of the model.
    what = "input" if phase.part == "data" else "what may be input"
    headline = (
        f"{every_rank(case.job)} spends {shared_ms / step_ms:.0%} of a step on {what}, mostly "
    )
    split = f": {ms(data_ms)} waiting for the loader and {ms(other_ms)} in other code"
    if not timings.is_timeline:
        headline, split = (
            f"{every_rank(case.job)} spends {shared_ms / step_ms:.0%} of its time ",
            "",
        )
    doubt = "evaluation or accumulation" if _may_accumulate(timings, shared_ms) else None
    yield Claim(
        "info" if doubt else "warning",
        [],
        headline + at(phase, blamed),
        f"That is {ms(shared_ms)} of {ms(step_ms)}{split}. {advice}",
        {
            "data_ms": round(data_ms, 3),
            "other_ms": round(other_ms, 3),
            "step_ms": round(step_ms, 3),
        },
        where=blamed.where,
        cause="gc" if blamed.is_gc else None,
        gain_ms=gain_ms,
        is_limit=True,
        doubt=doubt,
    )


def _covers_late_rank(case: Case, own: Claim, late: Claim) -> bool:
    """When all loaders are too slow, one is still the last, but fixing only it gains nothing."""
    assert case.input_times is not None
    is_slight = (late.gain_ms or 0) <= case.input_times.data_ms / 3
    return late.phase == "input" and (case.input_times.is_bursty or is_slight)


def _covers_line(case: Case, own: Claim, slow: Claim) -> bool:
    assert case.input_times is not None
    times = case.input_times
    return any(slow.line in site.where and times.may_be_input(site) for site in times.sites)


RULE = Rule(
    "input_bound",
    find,
    supersedes={
        "straggler": _covers_late_rank,
        "rotating_straggler": _covers_late_rank,
        "slow_line": _covers_line,
    },
)
