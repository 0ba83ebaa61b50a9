"""Pairing each job with a baseline run, and comparing their step times."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchshim._common.argument_checks import require_real
from torchshim._common.text import printable
from torchshim.ddp.diagnosing.analyses.stalls import long_steps, stalls_of
from torchshim.ddp.diagnosing.blind_spots import why_untimed
from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.findings import ms
from torchshim.ddp.diagnosing.matrices import mean
from torchshim.ddp.diagnosing.timings import SHARES

_STANDARD_ERRORS = 2


class _Profile(NamedTuple):
    step_ms: float
    error_ms: float
    phases_ms: dict[str, float]


def _profile(case: Case, is_split: bool) -> _Profile:
    """The phases of each step's last rank. A mean over the ranks would blame the waiting."""
    timings = case.steady
    long = long_steps(case.job, timings)
    stalls = stalls_of(case.job, timings, long)
    # Leave out long steps that are neither stalls nor evaluation: the machine probably paused.
    timings = timings.at(~long.is_long | long.is_evaluation | (stalls.steps if stalls else False))
    last = np.nan_to_num(timings.busy, nan=-1).argmax(axis=0), np.arange(len(timings.steps))
    phases = {
        share: float(mean(timings.of(*names)[last], timings.weights))
        for share, names in SHARES.items()
    }
    if not is_split:
        phases["other"] += sum(map(phases.pop, ("data", "optimizer", "evaluation")))
    spread = 1.5 * float(np.median(np.abs(timings.step_ms - np.median(timings.step_ms))))
    return _Profile(timings.mean_step_ms, spread / math.sqrt(len(timings.steps)), phases)


class Comparison:
    def __init__(self, now: Case, before: Case) -> None:
        is_split = now.timings.is_timeline and before.timings.is_timeline
        self.new, self.old = new, old = _profile(now, is_split), _profile(before, is_split)
        self.loss_ms = new.step_ms - old.step_ms
        self.is_slower = self.loss_ms > now.tolerance * old.step_ms
        noise_ms = _STANDARD_ERRORS * math.hypot(new.error_ms, old.error_ms)
        self.is_within_noise = self.loss_ms <= noise_ms
        self.change = f"{ms(new.step_ms)} against the baseline's {ms(old.step_ms)}"
        self.text = f"A step takes {self.change} ({self.loss_ms / old.step_ms:+.0%})."
        if now.job.world_size != before.job.world_size:
            self.text += f" The baseline ran on {before.job.world_size:,} rank(s)."
        if self.is_slower and self.is_within_noise:
            self.text += " The steps vary too much to call that slower: record more of them."


def checked_tolerance(name: str, value: Any) -> float:
    require_real(name, value, "a number")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a fraction of 0 or more, such as 0.1, not {value}")
    return float(value)


def _timed(cases: Sequence[Case], what: str) -> list[Case]:
    if not (timed := [case for case in cases if case.has_step_time]):
        reason = why_untimed(cases[-1].job, cases[-1].timings) if cases else "it has no records"
        raise ValueError(f"{what} has no step time to compare: {reason}")
    return timed


def assign_baselines(cases: Sequence[Case], baseline: Sequence[Case], tolerance: Any) -> None:
    """Pairs each model with the baseline's latest run of it. Raises if there is no pair."""
    tolerance = checked_tolerance("tolerance", tolerance)
    timed = _timed(cases, "the run")
    references = {case.job.model: case for case in _timed(baseline, "the baseline")}
    models = {case.job.model for case in timed}
    if len(models) == len(references) == 1:  # a model may have been renamed
        references = dict(zip(models, references.values(), strict=True))
    if models.isdisjoint(references):
        names = " and ".join(", ".join(sorted(side)) for side in (models, references))
        raise ValueError(printable(f"the run and the baseline have no model in common: {names}"))
    for case in timed:
        case.baseline, case.tolerance = references.get(case.job.model), tolerance
