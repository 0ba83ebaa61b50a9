"""Rare long steps, as from a checkpoint, a garbage collection or one rank's evaluation."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from torchshim.ddp.diagnosing.analyses.details import columns_of
from torchshim.ddp.diagnosing.analyses.lines import blame
from torchshim.ddp.diagnosing.analyses.stalls import Stalls
from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.findings import ms, who_does
from torchshim.ddp.diagnosing.matrices import median
from torchshim.ddp.diagnosing.rules.advice import SHARE_EVALUATION, advice_for, at
from torchshim.ddp.diagnosing.rules.rule import Claim, Rule

_RECOMPILING = (
    "torch.compile compiles the model again there. Run with TORCH_LOGS=recompiles to see why, and "
    "mark the sizes that change as dynamic."
)
# Three compilations are normal: the first, one for evaluation, and one for a second batch size.
_USUAL_COMPILATIONS = 3


def _work_seen(case: Case, stalls: Stalls) -> str | None:
    """What the watchdog saw the ranks do in most of the stalls, if that was work."""
    if case.running.rows is None:
        return None
    seen: dict[int, str] = {}
    for rank in stalls.ranks:
        for history in case.job.ranks[rank].histories:
            for note in history.notes:
                (column,) = columns_of(case.running, np.array([note.done + 1]))
                if column >= 0 and stalls.steps[column] and note.phase != "wait" and note.still_s:
                    is_at_work = note.work is not None and note.quiet_s < note.still_s / 2
                    seen[column] = note.work if note.work and is_at_work else ""
    kinds = list(seen.values())
    commonest = max(kinds, key=kinds.count, default="")
    return commonest if commonest and 2 * kinds.count(commonest) >= stalls.times else None


def _when(stalls: Stalls) -> str:
    long_count, count, period = int(stalls.cells.any(axis=0).sum()), stalls.times, stalls.period
    when = f"every {period:,} steps" if period else f"{count:,} times" if count > 1 else "once"
    if period and len(stalls.ranks) > 1 and stalls.cells.sum() == long_count:
        when = f"in turn, one {when}"
    stretch = f" in each of {round(long_count / count)} steps" * (long_count >= 2 * count)
    return f"{when}, for {ms(stalls.typical_ms)}{stretch}"


def find(case: Case) -> Iterator[Claim]:
    if (stalls := case.stalls) is None or (phase := stalls.phase) is None:
        return
    timings, lost_ms = case.running, stalls.lost_ms
    steps = timings.steps[stalls.cells.any(axis=0)]
    blamed = blame(case.job, timings, stalls.cells, [phase.part], lost_ms / len(steps))
    advice, cause, doubt, gain_ms = advice_for(phase, blamed), None, None, lost_ms * blamed.share
    work = _work_seen(case, stalls)
    on_all_ranks = stalls.cells.sum() > 0.75 * len(steps) * len(timings.ranks)
    evaluation = timings.of("evaluation")
    evaluating = (evaluation - median(evaluation, 1)[:, None])[stalls.cells]
    if blamed.is_gc:
        cause = "gc"
    elif work == "compiling":
        advice, cause = _RECOMPILING, "compile"
        doubt = "a compilation that the job needs" if stalls.times <= _USUAL_COMPILATIONS else None
    elif np.nansum(evaluating) > lost_ms / 5 and not on_all_ranks:
        advice, cause = SHARE_EVALUATION, "uneven_work"
        gain_ms = lost_ms - float(np.nansum(stalls.own_ms.clip(0))) / len(timings.ranks)
    if work == "working" and stalls.times == 1 and not blamed.is_gc:
        doubt = "work that the job needs once"
    if on_all_ranks and not timings.is_timeline and phase.name == "input":
        doubt = "evaluation"
    share = lost_ms / float(case.steady.step_ms.sum())
    yield Claim(
        "info" if doubt else "warning",
        stalls.ranks,
        f"{who_does(stalls.ranks, 'stalls', 'stall')} {_when(stalls)} {at(phase, blamed)}",
        f"That is {share:.0%} of the run, as at step {steps[0]}. {advice}",
        {
            "period": stalls.period,
            "stalls": stalls.times,
            "stall_ms": round(stalls.typical_ms, 3),
            "first_step": int(steps[0]),
            "share": round(share, 4),
        },
        phase=phase.name,
        where=blamed.where,
        cause=cause,
        gain_ms=gain_ms / len(timings.steps),
        is_limit=cause != "uneven_work",
        doubt=doubt,
    )


RULE = Rule("stall", find)
