"""A stall for the first batch of each epoch."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from torchshim.ddp.diagnosing.analyses.lines import blame
from torchshim.ddp.diagnosing.analyses.stalls import period_of
from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.findings import ms, who_does
from torchshim.ddp.diagnosing.matrices import highest
from torchshim.ddp.diagnosing.rules.advice import place
from torchshim.ddp.diagnosing.rules.rule import Claim, Rule


def find(case: Case) -> Iterator[Claim]:
    if case.epoch_starts is None:
        return
    timings, excess = case.steady, case.epoch_starts.excess_ms
    costs, totals = highest(excess), excess.sum(axis=1)
    steps, typical_ms = timings.steps[costs > 0], float(np.median(costs[costs > 0]))
    ranks = np.array(timings.ranks)[totals >= totals.max() / 5].tolist()
    where = blame(case.job, timings, excess > costs / 2, ["data"], typical_ms).where
    period, share = period_of(steps, timings.steps), float(costs.sum() / timings.step_ms.sum())
    rhythm = f", every {period:,} steps" if period else ""
    yield Claim(
        "warning",
        ranks,
        f"{who_does(ranks, 'waits', 'wait')} {ms(typical_ms)} for the first batch of each "
        f"epoch{rhythm}{',' * bool(where)}{place(where)}",
        f"That is {share:.0%} of the run. If the loader has workers, pass persistent_workers=True, "
        "so that they start only once. Otherwise see what the sampler and the dataset do as a pass "
        "begins.",
        {
            "period": period,
            "stalls": len(steps),
            "stall_ms": round(typical_ms, 3),
            "first_step": int(steps[0]),
            "share": round(share, 4),
        },
        phase="input",
        where=where,
        cause="epoch_start",
        gain_ms=float(costs.mean()),
        is_limit=True,
    )


RULE = Rule("stall", find)
