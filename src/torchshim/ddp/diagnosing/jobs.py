"""Sorting records into jobs: one run of one model, on all its ranks."""

from __future__ import annotations

import array
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchshim.ddp.logging_data import DDPLoggingData
from torchshim.ddp.reading.checks import MAX_WORLD_SIZE
from torchshim.ddp.reading.history import History
from torchshim.ddp.recording.record_format import TIMING_KEYS
from torchshim.ddp.snapshot import Snapshot, context_of

Record = Snapshot | DDPLoggingData | Mapping[str, Any]

_TELLING_KEYS = (
    "unused_parameter_size",
    "prev_iteration_grad_ready_order_indices",
    "can_set_static_graph",
    "error",
)


class RankRecords:
    """One rank's records of one job, reduced as they come so that a long run fits in memory."""

    def __init__(self, first: Snapshot) -> None:
        self.first = self.latest = first
        self.samples = array.array("q")  # rows of TIMING_KEYS
        self.averaged: list[Snapshot] = []  # from a log, which has running means only
        # Each with the first and last iteration of its given snapshots.
        self.histories: dict[History, tuple[int, int]] = {}
        self._distinct: dict[tuple[object, ...], Snapshot] = {}

    @property
    def distinct(self) -> list[Snapshot]:
        """One record for each state of the errors and unused parameters, the latest state last."""
        return list(self._distinct.values())

    @property
    def history(self) -> History | None:
        """The history of the latest recording. None for format 1, dumps and logs."""
        return max(self.histories, key=lambda history: history.started_ns, default=None)

    def add(self, snapshot: Snapshot) -> None:
        self.latest, context, raw = snapshot, context_of(snapshot), snapshot.raw
        state = (*map(raw, _TELLING_KEYS), context.exception, context.unused_names)
        self._distinct.pop(state, None)
        self._distinct[state] = snapshot
        if raw("forward_compute_time"):
            self.samples.extend([raw(key) or 0 for key in TIMING_KEYS])
        elif raw("avg_backward_comm_time"):
            self.averaged.append(snapshot)
        if context.history is not None:
            iteration = raw("iteration") or 0
            low, high = self.histories.get(context.history, (iteration, iteration))
            self.histories[context.history] = min(low, iteration), max(high, iteration)


@dataclass(eq=False)
class Job:
    run: str
    model: str
    ranks: dict[int, RankRecords] = field(default_factory=dict)

    @property
    def latest(self) -> dict[int, Snapshot]:
        return {rank: records.latest for rank, records in self.ranks.items()}

    @property
    def histories(self) -> list[History]:
        return [history for records in self.ranks.values() for history in records.histories]

    @property
    def world_size(self) -> int:
        stated = max(snapshot.world_size or 0 for snapshot in self.latest.values())
        return max(min(stated, MAX_WORLD_SIZE), len(self.ranks))

    @property
    def started_ns(self) -> int:
        return min(context_of(records.first).started_ns for records in self.ranks.values())

    @functools.cached_property
    def span_ns(self) -> tuple[int, int]:
        """From its first step to its last, on the clock of the first rank that has steps."""
        records = max(self.ranks.values(), key=lambda r: any(len(h.counts) for h in r.histories))
        instants = [
            history.started_ns + step_ms * 10**6
            for history in records.histories
            for step_ms in (history.first_step_ms, history.last_step_ms)
        ]
        starts = records.samples[
            TIMING_KEYS.index("forward_compute_time_start") :: len(TIMING_KEYS)
        ]
        instants = instants or [start for start in starts if start] or [self.started_ns]
        return min(instants), max(instants)

    def runs_beside(self, other: Job) -> bool:
        """Whether the same processes train both models at the same time."""
        if other is self or other.group != self.group:
            return False
        return max(self.span_ns[0], other.span_ns[0]) < min(self.span_ns[1], other.span_ns[1])

    @functools.cached_property
    def group(self) -> object:
        """Equal for the jobs whose ranks are the same processes."""
        histories = self.histories
        where = histories[0].group if histories else self.model.partition(" (")[2].split(")")[0]
        return self.run, self.world_size, where

    @property
    def kind(self) -> str:
        """As `History.kind`. It is "setup" only if no rank has a model."""
        kinds = [history.kind for history in self.histories] or ["ddp"]
        return next((kind for kind in kinds if kind != "setup"), "setup")

    def global_rank(self, rank: int) -> int:
        history = self.ranks[rank].history if rank in self.ranks else None
        return rank if history is None or history.global_rank is None else history.global_rank


def _restarted(before: Snapshot, after: Snapshot) -> bool:
    if (after.iteration or 0) >= (before.iteration or 0):
        return False
    return not after.iteration or (after.forward_start_ns or 0) > (before.forward_start_ns or 0)


class _Labeller:
    """Gives ids to records that lack them: to a model by name and size, to a run by restarts."""

    def __init__(self) -> None:
        self._sizes: dict[tuple[int, str], list[int | None]] = {}
        self._attempts: dict[tuple[int, str], tuple[int, Snapshot]] = {}

    def label(self, rank: int, snapshot: Snapshot) -> tuple[str, str]:
        name, size = snapshot.model or "model", snapshot.total_parameter_size_bytes
        sizes = self._sizes.setdefault((rank, name), [])
        if size is not None and size not in sizes:
            sizes.append(size)
        model = f"{name}#{sizes.index(size) + 1}" if size in sizes[1:] else name
        attempt, previous = self._attempts.get((rank, model), (1, snapshot))
        attempt += _restarted(previous, snapshot)
        self._attempts[rank, model] = attempt, snapshot
        return str(attempt), model


def jobs_as_labelled(records: Iterable[Record]) -> list[Job]:
    jobs: dict[tuple[str, str], Job] = {}
    labeller = _Labeller()
    for record in records:
        snapshot = record if isinstance(record, Snapshot) else Snapshot(record)
        rank, context = snapshot.rank, context_of(snapshot)
        if rank is None:
            raise ValueError("a record has no 'rank', so it cannot be compared with others")
        key = (
            (context.run, context.model)
            if context.run and context.model
            else labeller.label(rank, snapshot)
        )
        if key not in jobs:
            jobs[key] = Job(*key)
        ranks = jobs[key].ranks
        if rank not in ranks:
            ranks[rank] = RankRecords(snapshot)
        ranks[rank].add(snapshot)
    return list(jobs.values())
