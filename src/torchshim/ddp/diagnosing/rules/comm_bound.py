"""Jobs in which every rank spends most of a step on communication."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from torchshim._common.text import byte_size
from torchshim.ddp.diagnosing.analyses.input_times import is_most, shows_all_ranks
from torchshim.ddp.diagnosing.analyses.lines import costliest_line, profile
from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.findings import ms
from torchshim.ddp.diagnosing.matrices import highest, lowest
from torchshim.ddp.diagnosing.rules.advice import place
from torchshim.ddp.diagnosing.rules.rule import Claim, Rule


def find(case: Case) -> Iterator[Claim]:
    job, timings = case.job, case.before_drift
    if timings is None or not shows_all_ranks(job, timings):
        return
    # Between two collectives of a step, one rank may be late in one phase and another in the next.
    work = np.sum([highest(t) for name, t in timings.phases.items() if name != "wait"], axis=0)
    network = np.minimum(timings.step_ms - work, lowest(timings.phases["wait"]))
    network_ms, step_ms = float(np.median(network)), float(np.median(timings.step_ms))
    if not is_most(network_ms - timings.cpu_wait_share * step_ms, step_ms):
        return
    size = next(iter(job.latest.values())).total_parameter_size_bytes or 0
    parts = ("wait",) if job.kind == "plain" else ("wait", "backward")
    line = costliest_line({s: t for s, t in profile(job, timings).items() if s.phase in parts})
    where = line.where if line else []
    advice = (
        "Check the network, make fewer and larger collectives, or do more work for each with "
        "larger batches."
        if job.kind == "plain"
        else "Check the network and any communication hook, compress the gradients, or do more "
        "work for each all-reduce with larger batches or no_sync."
    )
    amount = f", for {byte_size(size)} of gradients" * bool(size)
    yield Claim(
        "warning",
        [],
        f"Every rank spends {network_ms / step_ms:.0%} of a step waiting for "
        f"communication{',' * bool(where)}{place(where)}",
        f"That is {ms(network_ms)} of {ms(step_ms)}{amount}, with nobody late. {advice}",
        {"wait_ms": round(network_ms, 3), "step_ms": round(step_ms, 3), "gradient_bytes": size},
        where=where,
        gain_ms=network_ms,
        is_limit=True,
    )


RULE = Rule("comm_bound", find)
