"""Ranks whose memory keeps growing."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.timings import Timings
from torchshim.ddp.reading.history import History

_STRETCHES = 6
_MIN_STEPS = 3 * _STRETCHES
_FLOOR_KIB = 16 * 1024
# Growth from an allocator's warm-up levels off, so a leak must keep rising in every stretch.
_LEAST_RISE = 0.3  # of an even share of the whole rise


class Growth(NamedTuple):
    bytes_per_step: float
    last_bytes: float
    is_on_device: bool


def _growth(history: History, name: str, timings: Timings) -> Growth | None:
    assert timings.rows is not None
    numbers, (first, last) = history.counts[:, 0], timings.rows
    is_steady = (numbers >= first[0]) & (numbers <= last[-1])
    if (sizes := (history.details or {}).get(name)) is None or is_steady.sum() < _MIN_STEPS:
        return None
    numbers, sizes = numbers[is_steady], sizes[is_steady].astype(np.float64)
    # Use each stretch's minimum, which ignores memory that is freed again, as after an evaluation.
    levels = np.array([part.min() for part in np.array_split(sizes, _STRETCHES)])
    rise = levels[-1] - levels[0]
    if rise < _FLOOR_KIB or np.diff(levels).min() < _LEAST_RISE * rise / (_STRETCHES - 1):
        return None
    starts = [part[0] for part in np.array_split(numbers, _STRETCHES)]
    steps = (starts[-1] - starts[0]) / np.median(last - first + 1)
    return Growth(float(rise * 1024 / steps), float(sizes[-1] * 1024), name == "device_kib")


def memory_growths(job: Job, timings: Timings) -> dict[int, Growth]:
    """By rank. If both grow, the GPU's memory is reported, because it runs out sooner."""
    if timings.rows is None or len(timings.steps) < _MIN_STEPS:
        return {}
    found = {}
    for rank, records in job.ranks.items():
        if (history := records.history) is not None:
            growths = (_growth(history, name, timings) for name in ("device_kib", "memory_kib"))
            if growth := next(filter(None, growths), None):
                found[rank] = growth
    return found
