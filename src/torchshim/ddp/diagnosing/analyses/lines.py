"""Which lines of the script the time goes to, from the samples of the stack."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from torchshim.ddp.diagnosing.analyses.details import columns_of, detail
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.matrices import Matrix
from torchshim.ddp.diagnosing.timings import SHARES, Timings
from torchshim.ddp.reading.history import Site
from torchshim.ddp.recording.stacks import Frame, users_frames

Profile = dict[Site, float]
"""For each site, its mean milliseconds in a step."""

# A rank waits for DDP's all-reduce inside `backward()`, where a sample cannot tell the two apart.
_SAMPLED_AS_ONE = ("backward", "wait")
_STANDARD_ERRORS = 3


def _sampled(job: Job, timings: Timings, cells: Matrix, *, in_ms: bool) -> dict[Site, float]:
    """For each site, the total time of its samples if `in_ms`, and otherwise their count."""
    totals: dict[Site, float] = collections.defaultdict(float)
    for row in np.flatnonzero(cells.any(axis=1)):
        for history in job.ranks[timings.ranks[row]].histories:
            if history.samples is None or history.process is None:
                continue
            steps, sites, times = history.samples
            columns = columns_of(timings, steps)
            is_chosen = (columns >= 0) & cells[row, columns]
            sums = np.bincount(sites[is_chosen], times[is_chosen] if in_ms else None)
            for number in np.flatnonzero(sums).tolist():
                if (site := history.process.sites.get(number)) is not None:
                    totals[site] += float(sums[number])
    return totals


def profile(job: Job, timings: Timings, cells: Matrix | None = None) -> Profile:
    """The mean over those ranks and steps that `cells` marks, or over all.

    A phase's time is measured exactly, so the samples only divide it among the phase's sites.
    """
    is_timed = ~np.isnan(timings.phases["forward"])
    cells = is_timed if cells is None else cells & is_timed
    if timings.rows is None or not cells.any():
        return {}
    sampled = _sampled(job, timings, cells, in_ms=True)
    found: Profile = {}
    for parts in (_SAMPLED_AS_ONE, *([part] for part in SHARES if part not in _SAMPLED_AS_ONE)):
        if sites := {site: time for site, time in sampled.items() if site.phase in parts}:
            names = [name for part in parts for name in SHARES[part] if name in timings.phases]
            exact = sum(np.sum(timings.phases[n], where=cells, dtype=np.float64) for n in names)
            scale = float(exact / cells.sum()) / sum(sites.values())
            found |= {site: time * scale for site, time in sites.items()}
    return found


def growth(job: Job, timings: Timings, cells: Matrix, own: Profile, usual: Profile) -> Profile:
    """What each site of `own`, the profile of those cells, costs beyond its usual time.

    With few samples, a line that is always costly seems to have grown by chance. It is left out if
    the other lines explain most of the growth.
    """
    extra = {site: ms - usual.get(site, 0) for site, ms in own.items() if ms > usual.get(site, 0)}
    counts = _sampled(job, timings, cells, in_ms=False)
    count, total = sum(counts.get(site, 0) for site in own), sum(own.values())

    def standard_error(site: Site) -> float:
        return math.sqrt(usual.get(site, 0) * (total - usual.get(site, 0)) / count)

    certain = {s: ms for s, ms in extra.items() if ms > _STANDARD_ERRORS * standard_error(s)}
    return certain if sum(certain.values()) > sum(extra.values()) / 2 else extra


class Line(NamedTuple):
    where: list[Frame]  # the stack from that line outward, after any library frame that it calls
    ms: float  # with all that the line calls
    site: Site  # the costliest site whose stack includes the line


def costliest_line(costs: Profile, share: float = 0.75) -> Line | None:
    """The innermost of the user's lines through which that share of the time passes.

    Where the time is spread over several lines, that is the line which calls them.
    """
    through: dict[Frame, float] = collections.defaultdict(float)
    for site, time in costs.items():
        for frame in set(users_frames(site.where)):
            through[frame] += time
    if not through or (total := sum(costs.values())) <= 0:
        return None
    least = min(share * total, max(through.values()))
    heavy = {frame for frame, time in through.items() if time >= least}
    site = max((s for s in costs if heavy.intersection(s.where)), key=costs.__getitem__)
    frame = next(frame for frame in site.where if frame in heavy)
    is_innermost = frame == users_frames(site.where)[0]
    where = site.where if is_innermost else site.where[site.where.index(frame) :]
    return Line(list(where), through[frame], site)


class Blame(NamedTuple):
    """What some ranks spend their extra time on."""

    line: Line | None
    is_gc: bool
    share: float = 1  # the part of the extra time that fixing that line would remove

    @property
    def where(self) -> list[Frame]:
        return self.line.where if self.line else []


def blame(
    job: Job, timings: Timings, slow: Matrix, parts: Collection[str], excess_ms: float
) -> Blame:
    """Finds the line to blame, by comparing the `slow` cells with all the others.

    A cell is one rank at one step. The slow ones take `excess_ms` longer in those `parts`.
    """
    if timings.rows is None or not slow.any():
        return Blame(None, False)
    own = {site: ms for site, ms in profile(job, timings, slow).items() if site.phase in parts}
    extra = growth(job, timings, slow, own, profile(job, timings, ~slow))
    # Ranks that are not slow wait at `backward()`, which hides a longer backward pass.
    costs = extra if sum(extra.values()) > excess_ms / 3 else own
    collecting = detail(job, timings, "gc") / 1000
    gc_ms = collecting[slow].mean() - (collecting[~slow].mean() if not slow.all() else 0)
    line, is_gc = costliest_line(costs), bool(gc_ms > excess_ms / 2)
    share = line.ms / sum(costs.values()) if line else 1
    if is_gc:  # an automatic collection starts at any line that allocates
        return Blame(line if share > 0.5 else None, True)
    # Inside a model, several lines share one cause. In "other", each statement is a separate cause,
    # so fixing the line gains only its share.
    return Blame(line, False, share if share < 0.75 and "other" in parts else 1)


class LineCost(NamedTuple):
    frame: Frame
    ms: float  # without the user's functions that it calls
    parts: list[str]  # of the step, the largest first


def costliest_lines(job: Job, timings: Timings, count: int) -> list[LineCost]:
    by_line: dict[Frame, dict[str, float]] = collections.defaultdict(dict)
    for site, time in profile(job, timings).items():
        if own := users_frames(site.where):
            by_line[own[0]][site.phase] = by_line[own[0]].get(site.phase, 0) + time
    lines = []
    for frame, times in by_line.items():
        total = sum(times.values())
        parts = [part for part in sorted(times, key=times.__getitem__) if times[part] >= total / 10]
        if "backward" in parts and "wait" not in parts and job.kind != "plain":
            parts.insert(0, "wait")
        lines.append(LineCost(frame, total, parts[::-1]))
    return sorted(lines, key=lambda line: -line.ms)[:count]
