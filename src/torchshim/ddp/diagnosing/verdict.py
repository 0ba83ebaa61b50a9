"""The one sentence that a report opens with."""

from __future__ import annotations

from collections.abc import Sequence

from torchshim.ddp.diagnosing.findings import Cause, ms, name_ranks
from torchshim.ddp.diagnosing.jobs import Job

_LOSSES = {
    "data": "waiting for data",
    "wait": "waiting for other ranks and the network",
    "optimizer": "the optimizer",
    "evaluation": "evaluation",
    "other": "other work between steps",
}


def _saving(gain_ms: float, step_ms: float) -> str:
    gain_ms = min(gain_ms, step_ms)
    return f"{ms(gain_ms)} of the mean step's {ms(step_ms)} ({gain_ms / step_ms:.0%})"


def _without_a_fault(step_ms: float, shares: dict[str, float]) -> str:
    loss = max(_LOSSES, key=shares.__getitem__)
    compute = shares["forward"] + shares["backward"]
    saving = _saving(shares[loss] * step_ms, step_ms)
    if compute < 0.5:
        return (
            f"no single fault shows, but the model's computation takes only {compute:.0%} of the "
            f"time; removing the largest other part, {_LOSSES[loss]}, would save {saving}"
        )
    return (
        f"no fault shows, and the model's computation limits the job, at {compute:.0%} of the "
        f"time; removing the largest other part, {_LOSSES[loss]}, would save {saving}"
    )


def _weight(cause: Cause) -> tuple[bool, bool, bool, bool, float]:
    kind, severity = cause.finding.kind, cause.finding.severity
    is_sure_loss = severity == "warning" and cause.gain_ms > 0
    return kind == "stopped", severity == "error", kind == "regression", is_sure_loss, cause.gain_ms


def verdict(
    job: Job, causes: Sequence[Cause], status: str, times: tuple[float, dict[str, float]] | str
) -> str:
    """`times` is the mean step and its shares, or why they are unknown."""
    serious = [cause for cause in causes if cause.finding.severity != "info" or cause.gain_ms]
    cause = max(serious, key=_weight, default=None)
    if cause is not None:
        sentence = cause.clause
        if cause.finding.model != job.model and cause.finding.phase in ("forward", "backward"):
            sentence = f"In {cause.finding.model}, {sentence[0].lower()}{sentence[1:]}"
        if in_world := cause.finding.evidence.get("global_ranks"):
            own = name_ranks(cause.finding.ranks)
            sentence += f" ({own} of this process group means global {name_ranks(in_world)})"
        if cause.gain_ms:
            saving = f"{ms(cause.gain_ms)} a step"
            if not isinstance(times, str):
                saving = _saving(cause.gain_ms, times[0])
            is_limit = cause.finding.kind.endswith("_bound") or cause.finding.phase == "input"
            most = "up to" if is_limit else "about"
            fixing = "fixing that"
            if cause.finding.severity == "info":
                fixing = "that may be evaluation or accumulation, but if not, fixing it"
            sentence += f"; {fixing} would save {most} {saving}"
        return f"{sentence}."
    sentence = times if isinstance(times, str) else _without_a_fault(*times)
    if status == "stopped":
        sentence = f"the job was ended from outside, and up to then {sentence}"
    return f"{sentence[0].upper()}{sentence[1:]}."
