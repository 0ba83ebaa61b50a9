"""The rules for a slow job, in an order in which one fault gives one finding."""

from __future__ import annotations

import math

from torchshim.ddp.diagnosing.bounds import find_comm_bound, find_input_bound, starves_in_bursts
from torchshim.ddp.diagnosing.drift import STRETCHES, find_drift
from torchshim.ddp.diagnosing.findings import Cause
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.rotation import find_rotation
from torchshim.ddp.diagnosing.stalls import find_stall, long_steps
from torchshim.ddp.diagnosing.stragglers import find_stragglers
from torchshim.ddp.diagnosing.timings import Timings

_MOST_WORKERS = 32


def find_slowdowns(job: Job, timings: Timings) -> list[Cause]:
    if len(timings.steps) < 2:
        return []
    long = long_steps(timings)
    stall, stalled = find_stall(job, timings, long)
    if stall and stall.finding.evidence["stalls"] * _MOST_WORKERS > len(timings.steps):
        # A starved loader with N workers gives N batches at once, and then none for a while.
        starved = find_input_bound(job, timings.at(~long.is_evaluation))
        if starved and starved.finding.evidence["data_ms"] > stall.gain_ms / 2:
            stall, stalled = None, stalled & False
    usual = timings.at(~(stalled | long.is_evaluation))
    if len(usual.steps) < 2:
        return [stall] if stall else []

    drift, rotation = find_drift(job, usual), find_rotation(job, usual)
    explained = [rank for cause in (drift, rotation) if cause for rank in cause.finding.ranks]
    before_drift = usual.at(slice(len(usual.steps) // STRETCHES)) if drift else usual
    # A rank that is late from the start has a fault of its own, whatever drifts.
    stragglers = list(find_stragglers(job, usual, explained))
    if drift and not stragglers and not rotation:
        stragglers = list(find_stragglers(job, before_drift, []))
        stragglers = [s for s in stragglers if s.finding.ranks != drift.finding.ranks]
    input_bound = find_input_bound(job, before_drift)
    comm_bound = find_comm_bound(job, before_drift)
    causes = [cause for cause in (*stragglers, rotation) if cause]
    if input_bound is not None:
        # Of loaders that are all too slow, one is the last, and mending only it would gain nothing.
        least_ms = (
            math.inf if starves_in_bursts(usual) else input_bound.finding.evidence["data_ms"] / 3
        )
        causes = [c for c in causes if c.finding.phase != "input" or c.gain_ms > least_ms]
    return causes + [cause for cause in (input_bound, comm_bound, drift, stall) if cause]
