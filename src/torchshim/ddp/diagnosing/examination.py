"""Every rule over every job."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from torchshim.ddp.diagnosing import setup_checks, stops
from torchshim.ddp.diagnosing.blind_spots import blind_spots, why_untimed
from torchshim.ddp.diagnosing.fates import State, fates_of
from torchshim.ddp.diagnosing.findings import Cause, Finding, Summary
from torchshim.ddp.diagnosing.from_maps import timings_from_maps
from torchshim.ddp.diagnosing.from_timeline import timings_from_timeline
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.slowdowns import find_slowdowns
from torchshim.ddp.diagnosing.timings import SHARES, Timings
from torchshim.ddp.diagnosing.unused import find_unused
from torchshim.ddp.diagnosing.verdict import verdict

_SEVERITIES = ("error", "warning", "info")


@dataclass
class Diagnosis:
    job: Job
    timings: Timings
    causes: list[Cause]
    repeated: list[Cause] = field(default_factory=list)  # reported with a model that runs beside it
    status: str = "unknown"
    is_alive: bool = False
    comparison: str | None = None  # with a baseline

    @property
    def findings(self) -> list[Finding]:
        found = (cause.finding for cause in self.causes)
        return sorted(found, key=lambda finding: _SEVERITIES.index(finding.severity))

    @property
    def blind_spots(self) -> list[str]:
        return blind_spots(self.job, self.timings)

    @property
    def summary(self) -> Summary:
        job, steady = self.job, self.timings.steady
        step_ms = shares = None
        if steady.knows_wall_clock and len(steady.steps) and steady.mean_step_ms > 0:
            order = np.argsort(steady.step_ms)
            reached = np.cumsum(steady.weights[order]) / steady.weights.sum()
            p50, p95 = steady.step_ms[order][np.searchsorted(reached, [0.5, 0.95])].tolist()
            times = {"mean": steady.mean_step_ms, "p50": p50, "p95": p95}
            step_ms = {name: round(time, 3) for name, time in times.items()}
            totals = {s: sum(means[s] for means in steady.rank_means.values()) for s in SHARES}
            shares = {share: total / sum(totals.values()) for share, total in totals.items()}
        sentence = verdict(
            job,
            [*self.causes, *self.repeated],
            self.status,
            (steady.mean_step_ms, shares) if shares else why_untimed(job, self.timings),
        )
        micro_steps = self.timings.micro_steps
        return Summary(
            job.run, job.model, job.world_size, self.status, sentence, step_ms, shares, micro_steps
        )


def _examine(job: Job, siblings: list[Job]) -> Diagnosis:
    timings = timings_from_timeline(job) or timings_from_maps(job, siblings)
    setup = itertools.chain(
        setup_checks.find_mismatches(job),
        setup_checks.find_missing_ranks(job),
        find_unused(job),
        setup_checks.find_small_buckets(job),
    )
    causes = [
        *stops.find_errors(job),
        *find_slowdowns(job, timings.steady),
        *(Cause(finding, finding.message.split(". ")[0]) for finding in setup),
    ]
    return Diagnosis(job, timings, causes)


def _subject(finding: Finding) -> object:
    """Equal for what is wrong with the process, and so shows in each of its models."""
    is_shared = "gain_ms" in finding.evidence or finding.kind in ("error", "stopped")
    is_own = not is_shared or finding.phase in ("forward", "backward")
    return finding.kind, finding.phase, finding.ranks, is_own and finding.model


def _share_findings(earlier: Diagnosis, later: Diagnosis) -> None:
    known = [_subject(cause.finding) for cause in earlier.causes]
    later.causes = [cause for cause in later.causes if _subject(cause.finding) not in known]
    earlier.repeated += later.causes
    later.repeated += earlier.causes


def _examine_group(jobs: list[Job]) -> list[Diagnosis]:
    diagnoses = [_examine(job, list(filter(job.runs_beside, jobs))) for job in jobs]
    fates = fates_of(jobs)
    newest = max(jobs, key=lambda job: job.span_ns[1])
    current = [d for d in diagnoses if d.job is newest or d.job.runs_beside(newest)]
    steps = current[0].timings.steady.step_ms
    stop = stops.find_stop(current[0].job, fates, float(np.median(steps)) if len(steps) else 0)
    if stop is not None:
        current[0].causes.insert(0, stop)
    for earlier, later in itertools.combinations(diagnoses, 2):
        if earlier.job.runs_beside(later.job):
            _share_findings(earlier, later)
    for diagnosis in diagnoses:
        diagnosis.status = stops.status_of(diagnosis.job, fates, stop is not None)
        if stop is not None and diagnosis.status == "stopped":
            diagnosis.repeated.append(stop)
        diagnosis.is_alive = any(fate.state is State.RUNNING for fate in fates.values())
    return diagnoses


def examine(jobs: Sequence[Job]) -> list[Diagnosis]:
    groups: dict[object, list[Job]] = defaultdict(list)
    for job in jobs:
        groups[job.group].append(job)
    found = {d.job: d for group in groups.values() for d in _examine_group(group)}
    return [found[job] for job in jobs]
