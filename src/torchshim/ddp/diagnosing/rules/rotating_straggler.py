"""Ranks that take turns at being late."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from torchshim.ddp.diagnosing.analyses.details import has_larger_inputs
from torchshim.ddp.diagnosing.analyses.lines import blame
from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.findings import ms, name_ranks
from torchshim.ddp.diagnosing.matrices import highest, lowest
from torchshim.ddp.diagnosing.rules.advice import EVEN_OUT, advice_for, at
from torchshim.ddp.diagnosing.rules.rule import Claim, Rule, at_same_line


def find(case: Case) -> Iterator[Claim]:
    if (rotation := case.rotation) is None or (timings := case.usual) is None:
        return
    ranks, phase, lateness, variable = rotation
    late = lateness > 0
    count = int(late.any(axis=0).sum())
    late_ms = float(np.median(highest(lateness)[late.any(axis=0)]))
    blamed = blame(case.job, timings, late, [phase.part], late_ms)
    # A model's work cannot be left out, only moved to the ranks that have less.
    is_work = phase.name != "input" or has_larger_inputs(case.job, timings, late)
    is_shared = is_work and not blamed.is_gc
    yield Claim(
        "warning",
        ranks,
        f"{name_ranks(ranks).capitalize()} take turns at being late, by {ms(late_ms)} "
        f"{at(phase, blamed)}",
        f"That holds up {count:,} of {len(timings.steps):,} steps, though no one rank is always "
        f"slow. {EVEN_OUT if is_shared else advice_for(phase, blamed)}",
        {"late_ms": round(late_ms, 3), "late_steps": count, "sampled_steps": len(timings.steps)},
        phase=phase.name,
        where=blamed.where,
        cause="gc" if blamed.is_gc else "uneven_work" if is_shared else None,
        gain_ms=timings.gain_if_shared_ms(variable - lowest(variable))
        if is_shared
        else timings.gain_ms(lateness),
        is_limit=not is_shared,
    )


RULE = Rule("rotating_straggler", find, supersedes={"slow_line": at_same_line})
