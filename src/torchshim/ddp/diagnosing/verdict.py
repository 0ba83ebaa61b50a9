"""The one sentence that a report opens with."""

from __future__ import annotations

from collections.abc import Sequence

from torchshim.ddp.diagnosing.analyses.lines import costliest_line, profile
from torchshim.ddp.diagnosing.blind_spots import why_untimed
from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.causes import Cause
from torchshim.ddp.diagnosing.findings import ms, name_ranks, who_does
from torchshim.ddp.diagnosing.group import PATIENCE_SECONDS
from torchshim.ddp.diagnosing.rules.advice import place

_NOTABLE_SHARE = 0.2
_LOSSES = {
    "data": "waiting for data",
    "wait": "waiting for other ranks and the network",
    "optimizer": "the optimizer",
    "evaluation": "evaluation",
    "other": "work outside the model",
}


def _saving(gain_ms: float, step_ms: float) -> str:
    gain_ms = min(gain_ms, step_ms)
    return f"{ms(gain_ms)} of the mean step's {ms(step_ms)} ({gain_ms / step_ms:.0%})"


def _without_a_fault(case: Case, shares: dict[str, float]) -> str:
    step_ms, loss = case.steady.mean_step_ms, max(_LOSSES, key=shares.__getitem__)
    sites = {site: t for site, t in profile(case.job, case.steady).items() if site.phase == loss}
    line = costliest_line(sites) if loss != "wait" and shares[loss] >= _NOTABLE_SHARE else None
    mostly = f", mostly{place(line.where)}" if line else ""
    largest = _LOSSES[loss] + mostly
    compute = shares["forward"] + shares["backward"]
    saving = _saving(shares[loss] * step_ms, step_ms)
    if loss == "other" and shares[loss] >= _NOTABLE_SHARE:
        # A model that is compiled in place, or not called as a module, runs in "other" too.
        return (
            f"no single fault shows, but {shares[loss]:.0%} of the time is spent outside the timed "
            f"calls of the model{mostly}; unless that is part of training, removing it would save "
            f"{saving}"
        )
    if compute < 0.5:
        return (
            f"no single fault shows, but the model's computation takes only {compute:.0%} of the "
            f"time; removing the largest other part, {largest}, would save {saving}"
        )
    return (
        f"no fault shows, and the model's computation limits the job, at {compute:.0%} of the "
        f"time; removing the largest other part, {largest}, would save {saving}"
    )


def _weight(cause: Cause) -> tuple[bool, bool, bool, bool, float]:
    kind, severity, gain_ms = cause.finding.kind, cause.finding.severity, cause.claim.gain_ms or 0
    is_sure_loss = severity == "warning" and gain_ms > 0
    is_stop = kind in ("stopped", "collective_mismatch")
    return is_stop, severity == "error", kind == "regression", is_sure_loss, gain_ms


def _of_a_cause(case: Case, cause: Cause) -> str:
    finding, claim = cause
    sentence = claim.headline
    if finding.model != case.job.model and finding.phase in ("forward", "backward"):
        sentence = f"In {finding.model}, {sentence[0].lower()}{sentence[1:]}"
    if in_world := finding.evidence.get("global_ranks"):
        own = name_ranks(finding.ranks)
        sentence += f" ({own} of this process group means global {name_ranks(in_world)})"
    if claim.gain_ms:
        saving = f"{ms(claim.gain_ms)} a step"
        if case.has_step_time:
            saving = _saving(claim.gain_ms, case.steady.mean_step_ms)
        fixing = (
            f"that may be {claim.doubt}, but if not, fixing it" if claim.doubt else "fixing that"
        )
        sentence += f"; {fixing} would save {'up to' if claim.is_limit else 'about'} {saving}"
    return sentence


def _long_work(case: Case) -> str | None:
    """What the ranks of a running job do instead of training, if that has gone on for a while."""
    hang_afters = (history.hang_after_s for history in case.job.histories)
    least_s = min(PATIENCE_SECONDS, *filter(None, hang_afters), PATIENCE_SECONDS)
    working = {r: f for r, f in case.group.fates.items() if f.work and f.work_s >= least_s / 2}
    if not working:
        return None
    fate = next(iter(working.values()))
    ranks = [rank for rank, other in working.items() if other.work == fate.work]
    doing = "compiling (torch.compile)" if fate.work == "compiling" else "at work outside training"
    if fate.work != "compiling" and fate.phase in ("forward", "backward", "evaluation"):
        doing = "at work in one long call of the model"
    return (
        f"{who_does(ranks, 'is', 'are')} {doing}{place(fate.where)}, for {fate.work_s:.0f} s so far"
    )


def _ending(case: Case, status: str) -> str:
    """The opening words of a verdict that names no error, for a job that has not finished."""
    if status == "stopped":
        signals = {history.preempted_by for history in case.job.histories} - {None}
        by = f" by {signals.pop()}" if len(signals) == 1 else ""
        return f"the job was ended from outside{by}, and up to then "
    if status == "unknown" and any(history.may_be_cut for history in case.job.histories):
        return "the records stop without showing whether the job did, and up to there "
    return ""


def verdict(case: Case, causes: Sequence[Cause], shares: dict[str, float] | None) -> str:
    """`shares` are None if the step time is unknown."""
    status = case.group.status_of(case.job)
    serious = [c for c in causes if c.finding.severity != "info" or c.claim.gain_ms]
    cause = max(serious, key=_weight, default=None)
    has_error = cause is not None and cause.finding.severity == "error"
    if status == "running" and not has_error and (work := _long_work(case)):
        return f"{work}."
    sentence = "" if has_error else _ending(case, status)
    if cause is not None:
        found = _of_a_cause(case, cause)
        sentence += f"{found[0].lower()}{found[1:]}"
    elif shares is None:
        sentence += why_untimed(case.job, case.timings)
    else:
        sentence += _without_a_fault(case, shares)
    return f"{sentence[0].upper()}{sentence[1:]}."
