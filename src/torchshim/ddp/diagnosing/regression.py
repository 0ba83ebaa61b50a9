"""Whether a job has become slower than a baseline run, and in which phase."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchshim._checks import require_real
from torchshim._text import printable
from torchshim.ddp.diagnosing.blind_spots import why_untimed
from torchshim.ddp.diagnosing.examination import Diagnosis
from torchshim.ddp.diagnosing.findings import Cause, ms
from torchshim.ddp.diagnosing.matrices import mean
from torchshim.ddp.diagnosing.phases import phase_named
from torchshim.ddp.diagnosing.stalls import find_stall, long_steps
from torchshim.ddp.diagnosing.timings import SHARES

_STANDARD_ERRORS = 2


class _Profile(NamedTuple):
    step_ms: float
    error_ms: float
    phases_ms: dict[str, float]


def _profile(diagnosis: Diagnosis, is_split: bool) -> _Profile:
    """The phases of each step's last rank. A mean over the ranks would blame the waiting."""
    timings = diagnosis.timings.steady
    long = long_steps(timings)
    _, stalled = find_stall(diagnosis.job, timings, long)
    # A pause of the machine is no property of the job.
    timings = timings.at(~long.is_long | stalled | long.is_evaluation)
    last = np.nan_to_num(timings.busy, nan=-1).argmax(axis=0), np.arange(len(timings.steps))
    phases = {
        share: float(mean(timings.of(*names)[last], timings.weights))
        for share, names in SHARES.items()
    }
    if not is_split:
        phases["other"] += sum(map(phases.pop, ("data", "optimizer", "evaluation")))
    spread = 1.5 * float(np.median(np.abs(timings.step_ms - np.median(timings.step_ms))))
    return _Profile(timings.mean_step_ms, spread / math.sqrt(len(timings.steps)), phases)


def _timed(diagnoses: Sequence[Diagnosis], what: str) -> list[Diagnosis]:
    timed = [diagnosis for diagnosis in diagnoses if diagnosis.summary.step_ms]
    if not timed:
        reason = "it has no records"
        if diagnoses:
            reason = why_untimed(diagnoses[-1].job, diagnoses[-1].timings)
        raise ValueError(f"{what} has no step time to compare: {reason}")
    return timed


def _compare(now: Diagnosis, before: Diagnosis, tolerance: float) -> None:
    is_split = now.timings.is_timeline and before.timings.is_timeline
    new, old = _profile(now, is_split), _profile(before, is_split)
    loss_ms = new.step_ms - old.step_ms
    change = f"{ms(new.step_ms)} against the baseline's {ms(old.step_ms)}"
    now.comparison = f"A step takes {change} ({loss_ms / old.step_ms:+.0%})."
    if now.job.world_size != before.job.world_size:
        now.comparison += f" The baseline ran on {before.job.world_size:,} rank(s)."
    if loss_ms <= tolerance * old.step_ms:
        return
    if loss_ms <= _STANDARD_ERRORS * math.hypot(new.error_ms, old.error_ms):
        now.comparison += " The steps vary too much to call that slower: record more of them."
        return
    name = max(new.phases_ms, key=lambda name: new.phases_ms[name] - old.phases_ms[name])
    phase = phase_named((before if now.timings.is_timeline else now).timings, name)
    clause = f"A step is {loss_ms / old.step_ms:.0%} slower than the baseline's, {phase.where}"
    finding = now.job.finding(
        "regression",
        "warning",
        [],
        f"{clause}: {change}. The phase '{name}' went from {ms(old.phases_ms[name])} to "
        f"{ms(new.phases_ms[name])} on the rank that the others wait for. {phase.advice}",
        name,
        step_ms=round(new.step_ms, 3),
        baseline_step_ms=round(old.step_ms, 3),
        baseline_run=before.job.run,
        phase_change_ms={n: round(t - old.phases_ms[n], 3) for n, t in new.phases_ms.items()},
        gain_ms=round(loss_ms, 3),
    )
    now.causes.append(Cause(finding, clause))


def checked_tolerance(name: str, value: Any) -> float:
    require_real(name, value, "a number")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a fraction of 0 or more, such as 0.1, not {value}")
    return float(value)


def compare(diagnoses: Sequence[Diagnosis], baseline: Sequence[Diagnosis], tolerance: Any) -> None:
    """Each model is held against the baseline's latest run of it. Raises if there is no pair."""
    tolerance = checked_tolerance("tolerance", tolerance)
    timed = _timed(diagnoses, "the run")
    references = {d.job.model: d for d in _timed(baseline, "the baseline")}
    models = {diagnosis.job.model for diagnosis in timed}
    if len(models) == len(references) == 1:  # a model may have been renamed
        references = dict(zip(models, references.values(), strict=True))
    if models.isdisjoint(references):
        names = " and ".join(", ".join(sorted(side)) for side in (models, references))
        raise ValueError(printable(f"the run and the baseline have no model in common: {names}"))
    for diagnosis in diagnoses:
        reference = references.get(diagnosis.job.model)
        if reference is None or not diagnosis.summary.step_ms:
            diagnosis.comparison = "Not compared with the baseline: one of them has no step time."
        else:
            _compare(diagnosis, reference, tolerance)
