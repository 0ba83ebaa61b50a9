"""Runs every rule on every job."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from torchshim.ddp.diagnosing.analyses.fates import State
from torchshim.ddp.diagnosing.analyses.lines import LineCost, costliest_lines
from torchshim.ddp.diagnosing.baselines import Comparison, assign_baselines
from torchshim.ddp.diagnosing.blind_spots import blind_spots
from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.causes import Cause, causes_of
from torchshim.ddp.diagnosing.findings import Finding, Summary
from torchshim.ddp.diagnosing.group import Group
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.timings import SHARES, Timings
from torchshim.ddp.diagnosing.verdict import verdict

_SEVERITIES = ("error", "warning", "info")
_LINES = 5
_ABOUT_THE_END = ("stopped", "collective_mismatch")


@dataclass
class Diagnosis:
    case: Case
    causes: list[Cause]
    comparison: str | None  # with a baseline
    # Causes that are listed under another model of the same processes.
    repeated: list[Cause] = field(default_factory=list)

    @property
    def job(self) -> Job:
        return self.case.job

    @property
    def timings(self) -> Timings:
        return self.case.timings

    @property
    def status(self) -> str:
        return self.case.group.status_of(self.job)

    @property
    def is_alive(self) -> bool:
        return any(fate.state is State.RUNNING for fate in self.case.group.fates.values())

    @property
    def findings(self) -> list[Finding]:
        found = (cause.finding for cause in self.causes)
        return sorted(found, key=lambda finding: _SEVERITIES.index(finding.severity))

    @property
    def blind_spots(self) -> list[str]:
        return blind_spots(self.job, self.timings)

    @functools.cached_property
    def costliest_lines(self) -> list[LineCost]:
        return costliest_lines(self.job, self.timings.steady, _LINES)

    @property
    def summary(self) -> Summary:
        job, steady = self.job, self.timings.steady
        step_ms = shares = None
        if self.case.has_step_time:
            order = np.argsort(steady.step_ms)
            reached = np.cumsum(steady.weights[order]) / steady.weights.sum()
            p50, p95 = steady.step_ms[order][np.searchsorted(reached, [0.5, 0.95])].tolist()
            times = {"mean": steady.mean_step_ms, "p50": p50, "p95": p95}
            step_ms = {name: round(time, 3) for name, time in times.items()}
            totals = {s: sum(means[s] for means in steady.rank_means.values()) for s in SHARES}
            shares = {share: total / sum(totals.values()) for share, total in totals.items()}
        sentence = verdict(self.case, [*self.causes, *self.repeated], shares)
        micro_steps = self.timings.micro_steps
        return Summary(
            job.run, job.model, job.world_size, self.status, sentence, step_ms, shares, micro_steps
        )


def _subject(job: Job, finding: Finding) -> object:
    """A key that is equal for one fault of the process, as it shows in each of its models."""
    of_process = ("error", "memory_growth", *_ABOUT_THE_END)
    is_shared = "gain_ms" in finding.evidence or finding.kind in of_process
    # Only with DDP is it known to which model a forward or backward pass belongs.
    is_in_model = finding.phase in ("forward", "backward") and job.kind != "plain"
    is_own = not is_shared or is_in_model or finding.kind == "redundant_sync"
    line = finding.line if finding.kind == "slow_line" else None
    return finding.kind, finding.phase, finding.ranks, line, is_own and finding.model


def _share_findings(earlier: Diagnosis, later: Diagnosis) -> None:
    known = [_subject(earlier.job, cause.finding) for cause in earlier.causes]
    later.causes = [
        cause
        for cause in later.causes
        if cause.finding.kind == "regression" or _subject(later.job, cause.finding) not in known
    ]
    earlier.repeated += [cause for cause in later.causes if cause.finding.kind != "regression"]
    later.repeated += [cause for cause in earlier.causes if cause.finding.kind != "regression"]


def _cases(jobs: Sequence[Job]) -> list[Case]:
    members: dict[object, list[Job]] = defaultdict(list)
    for job in jobs:
        members[job.group].append(job)
    groups = {key: Group(own) for key, own in members.items()}
    return [Case(job, groups[job.group]) for job in jobs]


def _comparison(case: Case) -> str:
    if case.baseline is None:
        return "Not compared with the baseline: one of them has no step time."
    return Comparison(case, case.baseline).text


def examine(
    jobs: Sequence[Job], baseline: Sequence[Job] | None = None, tolerance: float = 0
) -> list[Diagnosis]:
    cases = _cases(jobs)
    if baseline is not None:
        assign_baselines(cases, _cases(baseline), tolerance)
    diagnoses = [
        Diagnosis(case, causes_of(case), None if baseline is None else _comparison(case))
        for case in cases
    ]
    for earlier, later in itertools.combinations(diagnoses, 2):
        if earlier.job.runs_beside(later.job):
            _share_findings(earlier, later)
    for one, other in itertools.permutations(diagnoses, 2):
        if one.case.group is other.case.group and one.status == "stopped":
            one.repeated += [c for c in other.causes if c.finding.kind in _ABOUT_THE_END]
    return diagnoses
