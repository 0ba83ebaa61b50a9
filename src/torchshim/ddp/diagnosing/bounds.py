"""Jobs in which every rank spends most of a step on input, or on communication."""

from __future__ import annotations

import numpy as np

from torchshim._text import byte_size
from torchshim.ddp.diagnosing.findings import Cause, ms
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.matrices import highest, lowest, mean, quantile
from torchshim.ddp.diagnosing.phases import phase_named
from torchshim.ddp.diagnosing.timings import Timings

_MIN_STEPS = 4
_FLOOR_MS = 10.0


def _is_most(part_ms: float, step_ms: float) -> bool:
    return part_ms > max(_FLOOR_MS, step_ms / 2)


def _can_tell(job: Job, timings: Timings) -> bool:
    return len(timings.ranks) == job.world_size and len(timings.steps) >= _MIN_STEPS


def _may_accumulate(timings: Timings, between_ms: float) -> bool:
    """In DDP's maps, steps under no_sync show only as a gap of so many computations."""
    if timings.is_timeline:
        return False
    computations = between_ms / float(np.median(lowest(timings.of("forward", "backward"))))
    return 0.97 <= computations / max(1, int(computations / 0.97)) <= 1.08


def starves_in_bursts(timings: Timings) -> bool:
    """Whether every rank's loader prefetches, and still leaves it waiting at the same steps.

    Which of such loaders is the last to deliver is chance, and mending only that one gains nothing.
    """
    data = timings.of("data")
    means = mean(data, timings.weights)
    is_bursty = quantile(data, 0.25, axis=1) < means / 2
    wait_together = np.nansum(lowest(data)) > np.nansum(highest(data)) / 5
    return bool(wait_together and is_bursty.all())


def find_input_bound(job: Job, timings: Timings) -> Cause | None:
    if not _can_tell(job, timings) or not timings.knows_wall_clock:
        return None
    # Workers hand over batches in bursts, so only the mean shows what a loader costs.
    data = highest(timings.of("data")) if starves_in_bursts(timings) else timings.of("data")
    data_ms = float(np.fmin.reduce(mean(data, timings.weights), axis=None))
    other = lowest(timings.of("other"))
    other_ms = min(float(mean(other, timings.weights)), 2 * float(np.median(other)))
    shared_ms, step_ms = data_ms + other_ms, timings.mean_step_ms
    if not _is_most(shared_ms, step_ms):
        return None
    phase = phase_named(timings, "data" if data_ms > other_ms else "other")
    clause = f"Every rank spends {shared_ms / step_ms:.0%} of a step on input, mostly {phase.where}"
    split = f": {ms(data_ms)} waiting for the loader and {ms(other_ms)} in other code"
    if not timings.is_timeline:
        clause = f"Every rank spends {shared_ms / step_ms:.0%} of its time between timed steps"
        split = ""
    finding = job.finding(
        "input_bound",
        "info" if _may_accumulate(timings, shared_ms) else "warning",
        [],
        f"{clause}. That is {ms(shared_ms)} of {ms(step_ms)}{split}. {phase.advice}",
        data_ms=round(data_ms, 3),
        other_ms=round(other_ms, 3),
        step_ms=round(step_ms, 3),
        gain_ms=round(shared_ms, 3),
    )
    return Cause(finding, clause)


def find_comm_bound(job: Job, timings: Timings) -> Cause | None:
    if not _can_tell(job, timings) or not timings.knows_wall_clock:
        return None
    # Between two collectives of a step, one rank may be late in one phase and another in the next.
    work = np.sum([highest(t) for name, t in timings.phases.items() if name != "wait"], axis=0)
    network = np.minimum(timings.step_ms - work, lowest(timings.phases["wait"]))
    network_ms, step_ms = float(np.median(network)), float(np.median(timings.step_ms))
    if not _is_most(network_ms - timings.cpu_wait_share * step_ms, step_ms):
        return None
    size = next(iter(job.latest.values())).total_parameter_size_bytes or 0
    clause = f"Every rank spends {network_ms / step_ms:.0%} of a step waiting for communication"
    finding = job.finding(
        "comm_bound",
        "warning",
        [],
        f"{clause}, with nobody late. That is {ms(network_ms)} of {ms(step_ms)}, for "
        f"{byte_size(size)} of gradients. Check the network and any communication hook, compress "
        "the gradients, or do more work for each all-reduce with larger batches or no_sync.",
        wait_ms=round(network_ms, 3),
        step_ms=round(step_ms, 3),
        gradient_bytes=size,
        gain_ms=round(network_ms, 3),
    )
    return Cause(finding, clause)
