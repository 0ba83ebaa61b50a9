"""Steps that grow steadily longer."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from torchshim.ddp.diagnosing.analyses.drift import STRETCHES
from torchshim.ddp.diagnosing.analyses.lines import blame
from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.findings import ms, who_does
from torchshim.ddp.diagnosing.rules.advice import advice_for, at
from torchshim.ddp.diagnosing.rules.rule import Claim, Rule, at_same_line

_WHAT_GROWS = (
    "Look for something that grows with the run, such as a list of tensors that keep their graphs, "
    "a log that is rewritten or memory that is running out; or for a device that is heating up."
)


def find(case: Case) -> Iterator[Claim]:
    if (drift := case.drift) is None or (timings := case.usual) is None:
        return
    slows, phase, levels = drift
    ranks = np.array(timings.ranks)[slows].tolist()
    third = len(timings.steps) // 3
    ends = timings.at(np.r_[:third, -third:0])
    late = slows[:, None] & (np.arange(2 * third) >= third)
    rise_ms = float(levels[-STRETCHES // 3 :].mean() - levels[: STRETCHES // 3].mean())
    blamed = blame(case.job, ends, late, [phase.part], rise_ms)
    yield Claim(
        "warning",
        ranks,
        f"{who_does(ranks, 'slows', 'slow')} down steadily {at(phase, blamed)}, so that a step has "
        f"grown from {ms(levels[0])} to {ms(levels[-1])}",
        f"{advice_for(phase, blamed)} {_WHAT_GROWS}" if blamed.is_gc else _WHAT_GROWS,
        {"first_ms": round(float(levels[0]), 3), "last_ms": round(float(levels[-1]), 3)},
        phase=phase.name,
        where=blamed.where,
        cause="gc" if blamed.is_gc else None,
        # The first stretch already includes some growth: about half of the rise to the second.
        gain_ms=float(levels.mean() - levels[0] + max(0, levels[1] - levels[0]) / 2),
    )


RULE = Rule("drift", find, supersedes={"slow_line": at_same_line, "input_bound": at_same_line})
