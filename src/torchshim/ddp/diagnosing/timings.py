"""Each rank's time by phase and step, from durations on its own clock only."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.snapshot import Snapshot

Matrix = np.ndarray[Any, Any]

PHASES = ("input", "forward", "backward", "wait")

_DURATIONS = (
    "forward_compute_time",
    "backward_compute_time",
    "backward_comm_time",
    "backward_compute_comm_overlap_time",
)
_AVERAGES = tuple(f"avg_{key}" for key in _DURATIONS)
_BUCKET_REBUILD_STEPS = 2
_LONG_WARM_UP_STEPS = 10
_MAX_CELLS = 50_000_000

Sample = tuple[float, ...]  # ns: the gap since the step before, then the four durations


def _measured_samples(records: list[Snapshot]) -> dict[int, Sample]:
    samples: dict[int, Sample] = {}
    ends: dict[int, int] = {}
    last_start = None
    for record in records:
        durations = [record.raw(key) or 0 for key in _DURATIONS]
        step, start = record.raw("iteration") or 0, record.raw("forward_compute_time_start")
        # An error or a changed graph renumbers old timings, and an unfinished step lacks some.
        if min(durations[:3]) <= 0 or (start and start == last_start):
            continue
        last_start, ends[step] = start, record.raw("backward_comm_time_end")
        gap = start - ends[step - 1] if start and ends.get(step - 1) else np.nan
        samples[step] = (gap, *durations)
    return samples


def _averages(record: Snapshot) -> Sample:
    return (np.nan, *(record.raw(key) or 0 for key in _AVERAGES))


def _samples_from_averages(records: list[Snapshot]) -> dict[int, Sample]:
    """A text log has running means. If it holds all of them, they give back each sample."""
    means = {record.iteration or 0: _averages(record) for record in records if record.avg_comm_time}
    if list(means)[:2] != [1, 2]:
        return means
    totals = np.array(list(means.values())) * np.arange(1, len(means) + 1)[:, None]
    return dict(zip(means, map(tuple, np.diff(totals, axis=0, prepend=0).clip(0)), strict=True))


def _samples(records: list[Snapshot]) -> dict[int, Sample]:
    samples = _measured_samples(records)
    if (
        0 < len(samples) < 3
        and max(samples) > _LONG_WARM_UP_STEPS // 2
        and records[-1].avg_comm_time
    ):
        samples[max(samples) + 1] = _averages(records[-1])  # a lone sample needs a witness
    return samples or _samples_from_averages(records)


def ignoring_gaps(statistic: Callable[..., Any], values: Matrix, axis: int | None = None) -> Any:
    """Applies a NaN-aware statistic, which is NaN where there are no values at all."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        return statistic(values, axis=axis)


class Timings:
    """Matrices of ranks by steps, in ms, with NaN where a rank has no sample.

    `input` is all that happens between two steps. `wait` is the time from the end of the backward
    computation to the end of the all-reduce.
    """

    def __init__(self, job: Job) -> None:
        samples = {
            rank: found for rank, records in job.ranks.items() if (found := _samples(records))
        }
        self.ranks = list(samples)
        self.steps = np.array(sorted(set().union(*samples.values())), dtype=np.int64)
        if len(self.ranks) * len(self.steps) > _MAX_CELLS:
            raise ValueError(f"more than {_MAX_CELLS:,} samples: record with a larger `every`")
        cube = np.full((5, len(self.ranks), len(self.steps)), np.nan)
        for row, found in enumerate(samples.values()):
            cube[:, row, np.searchsorted(self.steps, list(found))] = (
                np.array(list(found.values())).T / 1e6
            )
        gap, self.forward, self.backward, comm, overlap = cube
        self.wait = (comm - overlap).clip(0)
        span = self.forward + self.backward + self.wait
        # All ranks leave the all-reduce together, so the one with the shortest span started last.
        lateness = ignoring_gaps(functools.partial(np.nanmax, initial=0), span, 0) - span
        self.has_gaps = (np.isnan(gap) == np.isnan(span)).all(axis=0)
        self.input = np.where(self.has_gaps, gap.clip(0), lateness)
        self.total = self.input + span

    @functools.cached_property
    def steady(self) -> Matrix:
        """Which steps come after the warm-up."""
        late = self.steps > _LONG_WARM_UP_STEPS
        return late if late.sum() >= 2 * _LONG_WARM_UP_STEPS else self.steps > _BUCKET_REBUILD_STEPS

    def means(self) -> dict[int, dict[str, float]]:
        """Each rank's mean of each phase, after the warm-up if the run got that far."""
        chosen = self.steady if self.steady.any() else ~self.steady
        columns = {
            phase: ignoring_gaps(np.nanmean, getattr(self, phase)[:, chosen], 1) for phase in PHASES
        }
        return {
            rank: {phase: float(columns[phase][row]) for phase in PHASES}
            for row, rank in enumerate(self.ranks)
            if not np.isnan(columns["forward"][row])
        }
