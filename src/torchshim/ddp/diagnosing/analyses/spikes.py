"""Single long steps, each with the rank and the line that made it so."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from torchshim.ddp.diagnosing.analyses.lines import costliest_line, profile
from torchshim.ddp.diagnosing.analyses.stalls import long_steps
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.matrices import median
from torchshim.ddp.diagnosing.timings import SHARES, Timings
from torchshim.ddp.recording.stacks import Frame, users_frames

_MAX_SPIKES = 200


class Spike(NamedTuple):
    step: int
    ms: float
    ranks: list[int]  # all ranks, if the extra time was only waiting
    part: str
    line: Frame | None


def spikes(job: Job, timings: Timings) -> list[Spike]:
    """The longest first. A spike need not belong to a finding."""
    if len(timings.steps) < 2:
        return []
    long = long_steps(job, timings)
    columns = np.flatnonzero(long.is_long)
    columns = columns[np.argsort(-long.excess_ms[columns])][:_MAX_SPIKES]
    usual = {part: median(timings.of(*names), 1) for part, names in SHARES.items()}
    found = []
    for column in columns.tolist():
        step = timings.at([column])
        excess = {p: np.nan_to_num(step.of(*names)[:, 0] - usual[p]) for p, names in SHARES.items()}
        is_slow = sum(excess.values()) - excess["wait"] > long.excess_ms[column] / 2
        parts = [part for part in SHARES if (part == "wait") != is_slow.any()]
        is_slow |= not is_slow.any()
        part = max(parts, key=lambda part: float(excess[part][is_slow].sum()))
        sites = profile(job, step, is_slow[:, None])
        phases = ("wait", "backward") if part == "wait" else (part,)
        line = costliest_line({site: ms for site, ms in sites.items() if site.phase in phases})
        found.append(
            Spike(
                int(timings.steps[column]),
                float(timings.step_ms[column]),
                np.array(timings.ranks)[is_slow].tolist(),
                part,
                users_frames(line.where)[0] if line else None,
            )
        )
    return found
