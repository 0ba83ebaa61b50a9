"""A timeline for Perfetto, as Chrome trace events."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchshim._common.atomic_files import replacing
from torchshim.ddp.diagnosing.diagnosis import Diagnosis

MAX_RANK_STEPS = 100_000
"""The limit for a job, summed over its ranks. Perfetto can open about this many in a browser."""

# Only each phase's total in a step is recorded. This is their order in an ordinary loop.
_NAMES = {
    "optimizer": "optimizer",
    "evaluation": "evaluation",
    "other": "other",
    "data": "data",
    "forward": "forward",
    "others_forward": "forward of other models",
    "others_backward": "backward of other models",
    "backward": "backward",
    "wait": "wait",
}


def _events(diagnosis: Diagnosis, thread: int, start_us: int) -> Iterator[dict[str, Any]]:
    timings, job = diagnosis.timings, diagnosis.job
    timings = timings.at(slice(-max(1, MAX_RANK_STEPS // len(timings.ranks)), None))
    names = [name for name in _NAMES if name in timings.phases]
    usual_us = np.round(timings.step_ms * 1e3).astype(np.int64)
    unsampled_us = (timings.weights.astype(np.int64) - 1) * usual_us
    spans = np.round(np.stack([timings.phases[name] for name in names], axis=-1) * 1e3)
    is_timed = ~np.isnan(spans).any(axis=-1)
    spans = np.nan_to_num(spans).astype(np.int64)
    lengths = np.where(is_timed, spans.sum(axis=-1), usual_us)
    ends = np.cumsum(lengths + unsampled_us, axis=1)
    # The hosts' clocks need not agree, but the ranks leave each all-reduce together.
    ends -= np.median(ends - ends[0], axis=1).astype(np.int64)[:, None]
    starts = ends - lengths
    starts += start_us - starts.min()
    for row, rank in enumerate(map(job.global_rank, timings.ranks)):
        place = {"pid": rank, "tid": thread}
        yield {"ph": "M", "name": "process_name", **place, "args": {"name": f"rank {rank}"}}
        yield {
            "ph": "M",
            "name": "thread_name",
            **place,
            "args": {"name": f"{job.model} {job.run}"},
        }
        for column in np.flatnonzero(is_timed[row]).tolist():
            now, step = int(starts[row, column]), int(timings.steps[column])
            for name, length in zip(names, spans[row, column].tolist(), strict=True):
                if length:
                    span = {"ts": now, "dur": length, "args": {"step": step}}
                    yield {"ph": "X", "name": _NAMES[name], **place, **span}
                    now += length


def save_trace(diagnoses: Sequence[Diagnosis], path: Path) -> bool:
    """Returns whether every step fitted in."""
    timed = [diagnosis for diagnosis in diagnoses if diagnosis.timings.ranks]
    if not timed:
        raise ValueError("there is nothing to trace: these records hold no timings")
    origin_ns = min(diagnosis.job.span_ns[0] for diagnosis in timed)
    with replacing(path) as file:
        separator = '{"displayTimeUnit":"ms","traceEvents":[\n'
        for thread, diagnosis in enumerate(timed, 1):
            for event in _events(diagnosis, thread, (diagnosis.job.span_ns[0] - origin_ns) // 1000):
                file.write((separator + json.dumps(event, separators=(",", ":"))).encode())
                separator = ",\n"
        file.write(b"\n]}\n")
    return all(d.timings.phases["wait"].size <= MAX_RANK_STEPS for d in timed)
