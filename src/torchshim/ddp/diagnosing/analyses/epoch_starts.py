"""The wait for the first batch of each pass over a loader."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from torchshim.ddp.diagnosing.analyses.details import detail
from torchshim.ddp.diagnosing.analyses.stalls import SHARE_OF_RUN, is_heavy, least_excess_ms
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.matrices import Matrix, highest, quantile
from torchshim.ddp.diagnosing.timings import Timings

_RARE = 0.35  # of the steps


class EpochStarts(NamedTuple):
    excess_ms: Matrix  # of each rank at each step, and zero where no pass begins late

    def left_out_of(self, timings: Timings) -> Timings:
        """Subtracts these waits, so that other causes at the same steps are judged on their own."""
        others_waited = np.minimum(highest(self.excess_ms) - self.excess_ms, timings.phases["wait"])
        shorter = {
            "data": timings.phases["data"] - self.excess_ms,
            "wait": timings.phases["wait"] - others_waited,
        }
        return dataclasses.replace(timings, phases=timings.phases | shorter)


def epoch_starts(job: Job, timings: Timings) -> EpochStarts | None:
    """None unless the waits pass the thresholds for a stall."""
    if "data" not in timings.phases:
        return None
    first = detail(job, timings, "first_batch") / 1000
    begins = first.any(axis=0)
    if not begins.any() or begins.mean() > _RARE:
        return None
    # A loader that is too slow throughout takes as long for some of its later batches.
    usual = quantile(timings.phases["data"][:, ~begins], 0.9, axis=1)
    excess = np.nan_to_num(first - usual[:, None]).clip(0)
    excess *= highest(excess) > least_excess_ms(timings.at(~begins))
    costs = highest(excess)[excess.any(axis=0)]
    if costs.sum() <= SHARE_OF_RUN * timings.step_ms.sum():
        return None
    is_sure = len(costs) > 2 or is_heavy(float(np.median(costs)), float(costs.sum()))
    return EpochStarts(excess) if is_sure else None
