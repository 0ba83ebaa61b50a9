"""The rows of numbers in a recorder's file. `docs/ddp-recording.md` describes the format."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence

FORMAT_VERSION = 3
AFTER_CUT = "after_cut_line"
"""Marks the line after one that a killed process left unfinished."""
HEARTBEAT_SECONDS = 20.0
"""The longest time that a living process goes without writing a line."""
CONFIRMATION_SECONDS = 0.5
"""A hang is noted again this much later, when every rank that is stuck has noted it once."""

STEP_COUNTS = ("step", "iteration", "end_ms", "forwards", "optimizer_steps")
STEP_TIMES = (
    "data",
    "other",
    "optimizer",
    "evaluation",
    "wait",
    "forward",
    "backward",
    "others_forward",
    "others_backward",
)
"""Microseconds. The last two were spent in the process's other DDP models."""
STEP_DETAILS = ("first_batch", "gc", "backwards", "input_bytes", "memory_kib", "device_kib")
"""Since format 3. The first two are microseconds that `STEP_TIMES` includes."""
STEP_COLUMNS = STEP_COUNTS + STEP_TIMES + STEP_DETAILS

GRADIENTS = "DDP's all-reduce of gradients"
BUFFERS = "DDP's broadcast of buffers"
"""Two collectives that DDP starts from C++. The others are named as in `torch.distributed`."""

DURATION_KEYS = (
    "forward_compute_time",
    "backward_compute_time",
    "backward_comm_time",
    "backward_compute_comm_overlap_time",
)
TIMING_KEYS = ("iteration", "forward_compute_time_start", *DURATION_KEYS)
"""The keys that a diagnosis takes from each sample."""
SAMPLE_KEYS = (
    "iteration",
    "unused_parameter_size",
    *DURATION_KEYS,
    *(f"avg_{key}" for key in DURATION_KEYS),
    "forward_compute_time_start",
    "backward_compute_time_start",
    "backward_compute_time_end",
    "backward_comm_time_start",
    "backward_comm_time_end",
)
"""The keys that change from sample to sample. A row has them after the number of its variant."""


_sampled_values = operator.itemgetter(*SAMPLE_KEYS)


def packed_sample(ints: Mapping[str, int], origin_ns: int) -> tuple[int, ...]:
    """Stores each timestamp as its offset from what the durations predict, which is 0 on a CPU."""
    values = _sampled_values(ints)
    forward, backward, comm, overlap = values[2:6]
    start, backward_start, backward_end, comm_start, comm_end = values[10:]
    return (
        *values[:10],
        start - origin_ns,
        backward_start - start - forward,
        backward_end - backward_start - backward,
        comm_start - backward_end + overlap,
        comm_end - comm_start - comm,
    )


def unpacked_sample(values: Sequence[int], origin_ns: int) -> dict[str, int]:
    forward, backward, comm, overlap = values[2:6]
    instants = [origin_ns + values[10]]
    for expected, distance in zip((forward, backward, -overlap, comm), values[11:], strict=True):
        instants.append(instants[-1] + expected + distance)
    return dict(zip(SAMPLE_KEYS, (*values[:10], *instants), strict=True))
