"""The columns of a recording other than phase times, such as input sizes and GC time."""

from __future__ import annotations

import numpy as np

from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.matrices import Matrix
from torchshim.ddp.diagnosing.timings import Timings


def columns_of(timings: Timings, rows: Matrix) -> Matrix:
    """The step of `timings` that each of a recording's rows belongs to, or -1."""
    assert timings.rows is not None
    first, last = timings.rows
    columns = np.searchsorted(last, rows).clip(0, len(last) - 1)
    return np.where((rows >= first[columns]) & (rows <= last[columns]), columns, -1)


def detail(job: Job, timings: Timings, name: str) -> Matrix:
    """One of `STEP_DETAILS`, summed for each rank and step. Zero where it was not recorded."""
    found = np.zeros((len(timings.ranks), len(timings.steps)), np.float32)
    if timings.rows is None or not len(timings.steps):
        return found
    for row, rank in enumerate(timings.ranks):
        for history in job.ranks[rank].histories:
            if (values := (history.details or {}).get(name)) is not None:
                columns = columns_of(timings, history.counts[:, 0])
                found[row] += np.bincount(columns + 1, values, len(timings.steps) + 1)[1:]
    return found


def has_larger_inputs(job: Job, timings: Timings, slow: Matrix) -> bool:
    """Whether the ranks that are `slow` at a step got larger inputs there than the others."""
    steps = slow.any(axis=0) & ~slow.all(axis=0)
    sizes, slow = detail(job, timings, "input_bytes")[:, steps], slow[:, steps]
    return bool(steps.any() and sizes[slow].mean() > 1.1 * sizes[~slow].mean() > 0)
