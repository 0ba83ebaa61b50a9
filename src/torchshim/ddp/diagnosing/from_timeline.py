"""Timings from a recorder's own row for each step."""

from __future__ import annotations

import dataclasses

import numpy as np

from torchshim.ddp.diagnosing.jobs import Job, RankRecords
from torchshim.ddp.diagnosing.matrices import Matrix, blank
from torchshim.ddp.diagnosing.timings import Timings
from torchshim.ddp.recording.record_format import STEP_TIMES

_STEP, _ITERATION, _FORWARDS, _OPTIMIZER_STEPS = range(4)


def _rows(records: RankRecords) -> list[tuple[Matrix, Matrix]]:
    """The counts and times of each recording. Only steps that its snapshots cover are used."""
    found = []
    for history, (low, high) in records.histories.items():
        iterations = history.counts[:, _ITERATION]
        first, last = history.iterations
        # A recording's first step has no all-reduce to be timed from.
        start = 1 if low == first else max(1, int(np.searchsorted(iterations, low)))
        end = len(iterations) if high == last else int(np.searchsorted(iterations, high, "right"))
        if start < end:
            found.append((history.counts[start:end], history.times_ms[start:end]))
    return found


def _by_optimizer_step(timings: Timings, counts: Matrix) -> Timings:
    """Joins the rows whose all-reduces feed one optimizer step.

    A row ends with an all-reduce, so the optimizer step is counted in the row after them.
    """
    starts = np.flatnonzero(counts[:, _OPTIMIZER_STEPS])
    sizes = np.diff(starts, append=len(counts))
    size = int(np.median(sizes[:-1])) if len(starts) > 1 else 1
    if size == 1:  # even if a gradient scaler skips a step now and then
        return dataclasses.replace(timings, micro_steps=int(np.median(counts[:, _FORWARDS])))
    is_whole = np.append(np.ones(len(sizes) - 1, bool), sizes[-1] == size)
    phases = {
        name: np.add.reduceat(times, starts, axis=1)[:, is_whole]
        for name, times in timings.phases.items()
    }
    steps = (timings.steps[starts[0]] - 1) // size + 1 + np.flatnonzero(is_whole)
    forwards = int(np.median(np.add.reduceat(counts[:, _FORWARDS], starts)[is_whole]))
    rows = timings.steps[np.stack([starts, starts + sizes - 1])[:, is_whole]]
    weights = np.ones(len(steps))
    return dataclasses.replace(
        timings, steps=steps, phases=phases, weights=weights, micro_steps=forwards, rows=rows
    )


def timings_from_timeline(job: Job) -> Timings | None:
    rows = {rank: found for rank, records in job.ranks.items() if (found := _rows(records))}
    if not rows:
        return None
    parts = [(row, *part) for row, found in enumerate(rows.values()) for part in found]
    steps = np.unique(np.concatenate([counts[:, _STEP] for _, counts, _ in parts]))
    used = np.logical_or.reduce([times.any(axis=0) for _, _, times in parts])
    phases = {
        name: blank(len(rows), len(steps))
        for name, is_used in zip(STEP_TIMES, used, strict=True)
        if is_used or name in ("forward", "wait")
    }
    step_counts = np.zeros((len(steps), 4), np.int64)
    for row, counts, times in parts:
        columns = np.searchsorted(steps, counts[:, _STEP])
        step_counts[columns] = np.maximum(step_counts[columns], counts)
        for name, matrix in phases.items():
            matrix[row, columns] = times[:, STEP_TIMES.index(name)]
    timings = Timings(list(rows), steps, phases, np.ones(len(steps)), True, True)
    # Use the second-highest wait for a core: ranks that share one both wait for it, whereas a rank
    # that waits alone is a straggler.
    latest = (records.history for records in job.ranks.values())
    cpu_waits = sorted([0, 0, *(h.cpu_wait_share for h in latest if h and h.device == "cpu")])
    timings = dataclasses.replace(timings, cpu_wait_share=cpu_waits[-2], rows=np.stack([steps] * 2))
    return _by_optimizer_step(timings, step_counts)
