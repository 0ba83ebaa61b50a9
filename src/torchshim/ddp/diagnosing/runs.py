"""Assigns to runs the processes that could not agree on a run id, or have no model yet."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from torchshim.ddp.diagnosing.jobs import Job, Record, jobs_as_labelled
from torchshim.ddp.reading.history import Process

# The ranks of a job start within this time of each other, as their clocks show it.
_TOGETHER_NS = 600 * 10**9
_WARM_UP_ROWS = 2


@dataclass
class _Run:
    name: str
    rendezvous: object
    started_ns: int
    ranks: set[int] = field(default_factory=set)


def _process(job: Job) -> Process | None:
    return next((history.process for history in job.histories), None)


def _adopt_runs(jobs: list[Job]) -> None:
    """Puts a rank that never joined, or had no store, into the nearest run that lacks that rank."""
    runs: dict[str, _Run] = {}
    loners: dict[str, list[Job]] = {}
    for job in sorted(jobs, key=lambda job: job.started_ns):
        if (process := _process(job)) is not None and process.has_joined:
            run = runs.setdefault(job.run, _Run(job.run, process.rendezvous, job.started_ns))
            run.ranks.update(map(job.global_rank, job.ranks))
        elif process is not None and job.world_size > 1:
            loners.setdefault(job.run, []).append(job)
    for name, own in loners.items():
        first, process = own[0], _process(own[0])
        assert process is not None
        rank = first.global_rank(next(iter(first.ranks)))
        fitting = [
            (abs(run.started_ns - first.started_ns), run.name)
            for run in runs.values()
            if run.rendezvous == process.rendezvous and rank not in run.ranks
        ]
        distance_ns, nearest = min(fitting, default=(_TOGETHER_NS, name))
        name = nearest if distance_ns < _TOGETHER_NS else name
        run = runs.setdefault(name, _Run(name, process.rendezvous, first.started_ns))
        run.ranks.add(rank)
        for job in own:
            job.run = name


def _is_incidental(job: Job, jobs: list[Job]) -> bool:
    """Whether to drop the job, as for a launcher's wait or a trial pass before real training."""
    process, histories = _process(job), job.histories
    if process is None or process.launch is None:
        return False
    if job.kind == "setup":
        is_candidate = job.world_size == 1 and not process.has_joined
    else:
        is_candidate = job.kind == "plain" and all(
            h.end and not h.exception and len(h.counts) <= _WARM_UP_ROWS for h in histories
        )
    others = (other for other in jobs if other is not job and other.started_ns > job.started_ns)
    if job.kind == "plain":
        others = (o for o in jobs if any(len(h.counts) > _WARM_UP_ROWS for h in o.histories))
    return is_candidate and any(
        history.process and history.process.launch == process.launch
        for other in others
        for history in other.histories
    )


def sort_into_jobs(records: Iterable[Record]) -> list[Job]:
    """The oldest run comes first. A rank without a model is counted in its run's newest job."""
    labelled = jobs_as_labelled(records)
    _adopt_runs(labelled)
    merged: dict[tuple[str, str], Job] = {}
    for job in labelled:
        if not _is_incidental(job, labelled):
            merged.setdefault((job.run, job.model), job).ranks.update(job.ranks)
    jobs = sorted(merged.values(), key=lambda job: job.started_ns)
    for setup in [job for job in jobs if job.kind == "setup"]:
        if with_model := [job for job in jobs if job.run == setup.run and job is not setup]:
            jobs.remove(setup)
            for job in [job for job in with_model if job.world_size == setup.world_size][-1:]:
                job.ranks = setup.ranks | job.ranks
    for job in jobs:
        job.ranks = dict(sorted(job.ranks.items()))
    return jobs
