"""Every rule over every job: `diagnose`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from torchshim._checks import wrong_type
from torchshim.ddp.diagnosing import setup_checks
from torchshim.ddp.diagnosing.findings import Finding
from torchshim.ddp.diagnosing.jobs import Job, Record, sort_into_jobs
from torchshim.ddp.diagnosing.unused import find_unused

if TYPE_CHECKING:
    from torchshim.ddp.diagnosing.timings import Timings

_SEVERITIES = ("error", "warning", "info")


class Diagnosis(NamedTuple):
    job: Job
    timings: Timings
    findings: list[Finding]

    @property
    def blind_spots(self) -> list[str]:
        """What this job's records cannot show."""
        timings, notes = self.timings, []
        steps = timings.steps[timings.steady]
        if len(steps) < 2 or len(timings.ranks) < 2:
            notes.append(
                "Whether a rank is slow: that takes timings from two ranks, after warm-up."
            )
        elif len(steps) <= steps[-1] - steps[0] or steps[-1] <= 11:
            notes.append(
                "Steps that were not sampled. By itself DDP samples steps 1-10, then every 100th."
            )
        if len(steps) and not timings.has_gaps.any():
            notes.append(
                "Input time that all ranks share: 'input' is the delay behind the earliest rank."
            )
        return [
            *notes,
            "A slow loss as against a slow backward pass, or a slow network that all share.",
            "Whether the ranks agree on data, learning rate or weights, or hold NaN.",
        ]


def diagnose_job(job: Job) -> Diagnosis:
    # They need NumPy, which `import torchshim` should not wait for.
    from torchshim.ddp.diagnosing.stragglers import find_stragglers
    from torchshim.ddp.diagnosing.timings import Timings

    timings = Timings(job)
    findings = [
        *setup_checks.find_errors(job),
        *setup_checks.find_mismatches(job),
        *setup_checks.find_missing_ranks(job),
        *find_stragglers(job, timings),
        *find_unused(job),
        *setup_checks.find_small_buckets(job),
    ]
    return Diagnosis(job, timings, sorted(findings, key=lambda f: _SEVERITIES.index(f.severity)))


def diagnose(records: Iterable[Record]) -> list[Finding]:
    """The findings for what `read` returned, or for `DDPLoggingData` from all ranks.

    Each run and each model is judged on its own. A healthy job has no findings.
    """
    if isinstance(records, (str, os.PathLike)):
        raise wrong_type("records", "what ddp.read(path) returns", records)
    return [finding for job in sort_into_jobs(records) for finding in diagnose_job(job).findings]
