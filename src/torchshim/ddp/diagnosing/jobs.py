"""Sorting records into jobs: one run of one DDP model, on all its ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchshim.ddp.diagnosing.findings import Finding
from torchshim.ddp.logging_data import DDPLoggingData
from torchshim.ddp.reading.json_reader import MAX_WORLD_SIZE
from torchshim.ddp.snapshot import Snapshot, context_of

Record = Snapshot | DDPLoggingData | Mapping[str, Any]


@dataclass
class Job:
    run: str
    model: str
    ranks: dict[int, list[Snapshot]] = field(default_factory=dict)

    @property
    def latest(self) -> dict[int, Snapshot]:
        return {rank: records[-1] for rank, records in self.ranks.items()}

    @property
    def world_size(self) -> int:
        stated = max(snapshot.world_size or 0 for snapshot in self.latest.values())
        return max(min(stated, MAX_WORLD_SIZE), len(self.ranks))

    @property
    def started_ns(self) -> int:
        return min(context_of(records[0]).started_ns for records in self.ranks.values())

    def finding(
        self,
        kind: str,
        severity: str,
        ranks: Iterable[int],
        message: str,
        phase: str | None = None,
        **evidence: Any,
    ) -> Finding:
        return Finding(
            kind, severity, self.model, sorted(ranks), message, evidence, phase, self.run
        )


def _restarted(before: Snapshot, after: Snapshot) -> bool:
    if (after.iteration or 0) >= (before.iteration or 0):
        return False
    return not after.iteration or (after.forward_start_ns or 0) > (before.forward_start_ns or 0)


class _Labeller:
    """Gives ids to records that come without: a model by name and size, a run by its restart."""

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


def sort_into_jobs(records: Iterable[Record]) -> list[Job]:
    """The oldest run comes first."""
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
        jobs[key].ranks.setdefault(rank, []).append(snapshot)
    for job in jobs.values():
        job.ranks = dict(sorted(job.ranks.items()))
    return sorted(jobs.values(), key=lambda job: job.started_ns)
