"""The time outside the model that every rank spends in every step, and how much of it is input."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from torchshim.ddp.diagnosing.analyses.lines import Profile, profile
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.matrices import highest, lowest, mean, quantile
from torchshim.ddp.diagnosing.timings import Timings
from torchshim.ddp.reading.history import Site

_MIN_STEPS = 4
_FLOOR_MS = 10.0


def is_most(part_ms: float, step_ms: float) -> bool:
    return part_ms > max(_FLOOR_MS, step_ms / 2)


def shows_all_ranks(job: Job, timings: Timings) -> bool:
    has_steps = len(timings.steps) >= _MIN_STEPS and timings.knows_wall_clock
    return has_steps and len(timings.ranks) == job.world_size


class InputTimes(NamedTuple):
    data_ms: float
    other_ms: float  # without the lines that are known not to be input
    step_ms: float
    is_bursty: bool
    sites: Profile  # in "data" and "other", apart from the loss and the like
    has_loader: bool

    @property
    def is_bound(self) -> bool:
        return is_most(self.data_ms + self.other_ms, self.step_ms)

    def may_be_input(self, site: Site) -> bool:
        """A function may be input only if the loop uses its result and has no loader."""
        return site.role is None or (site.role == "value" and not self.has_loader)


def _starves_in_bursts(timings: Timings) -> bool:
    """Whether every rank's loader prefetches, and still leaves it waiting at the same steps.

    Then it is chance which loader delivers last, and fixing only that one gains nothing.
    """
    data = timings.of("data")
    means = mean(data, timings.weights)
    is_bursty = quantile(data, 0.25, axis=1) < means / 2
    wait_together = np.nansum(lowest(data)) > np.nansum(highest(data)) / 5
    return bool(wait_together and is_bursty.all())


def _shared_sites(job: Job, timings: Timings, totals: dict[str, float]) -> Profile:
    """Divides each part's total among its sites, using the ranks that are fastest in that part."""
    sites: Profile = {}
    for part, total in totals.items():
        means = mean(timings.of(part), timings.weights)
        is_quick = means <= 1.25 * np.fmin.reduce(means, axis=None) + 1
        cells = np.broadcast_to(is_quick[:, None], timings.phases["wait"].shape)
        own = {site: ms for site, ms in profile(job, timings, cells).items() if site.phase == part}
        sites |= {site: total * ms / sum(own.values()) for site, ms in own.items() if ms > 0}
    return sites


def input_times(job: Job, timings: Timings) -> InputTimes | None:
    if not shows_all_ranks(job, timings):
        return None
    # Workers hand over batches in bursts, so only the mean shows what a loader costs.
    is_bursty = _starves_in_bursts(timings)
    data = highest(timings.of("data")) if is_bursty else timings.of("data")
    data_ms = float(np.fmin.reduce(mean(data, timings.weights), axis=None))
    other = lowest(timings.of("other"))
    other_ms = min(float(mean(other, timings.weights)), 2 * float(np.median(other)))
    if job.kind == "plain" and not np.nansum(timings.phases["forward"]):
        other_ms = 0  # without modules, the model's own lines cannot be told from the others
    sites = _shared_sites(job, timings, {"data": data_ms, "other": other_ms})
    has_loader = bool(np.median(lowest(timings.of("data"))) > 0)
    times = InputTimes(data_ms, other_ms, timings.mean_step_ms, is_bursty, sites, has_loader)
    no_input_ms = sum(ms for site, ms in sites.items() if not times.may_be_input(site))
    outside = {site: ms for site, ms in sites.items() if site.role != "training"}
    return times._replace(other_ms=max(0, other_ms - no_input_ms), sites=outside)
