"""`diagnose` and `summarize`."""

from __future__ import annotations

import os
from collections.abc import Iterable

from torchshim._common.argument_checks import wrong_type
from torchshim.ddp.diagnosing.findings import Finding, Summary
from torchshim.ddp.diagnosing.jobs import Job, Record
from torchshim.ddp.diagnosing.runs import sort_into_jobs

TOLERANCE = 0.1


def _jobs(name: str, records: Iterable[Record]) -> list[Job]:
    if isinstance(records, (str, os.PathLike)):
        raise wrong_type(name, "what ddp.read(path) returns", records)
    return sort_into_jobs(records)


def diagnose(
    records: Iterable[Record],
    *,
    baseline: Iterable[Record] | None = None,
    tolerance: float = TOLERANCE,
) -> list[Finding]:
    """The findings for what `read` returned, or for `DDPLoggingData` from all ranks.

    Each run is judged on its own. A healthy job has no findings. A step that is slower than in the
    `baseline` records by more than the fraction `tolerance` is a regression.
    """
    # It needs NumPy, which `import torchshim` should not wait for.
    from torchshim.ddp.diagnosing.diagnosis import examine

    jobs = _jobs("records", records)
    diagnoses = examine(jobs, None if baseline is None else _jobs("baseline", baseline), tolerance)
    return [finding for diagnosis in diagnoses for finding in diagnosis.findings]


def summarize(records: Iterable[Record]) -> list[Summary]:
    """The verdict and the step time of each run of each model, the oldest first."""
    from torchshim.ddp.diagnosing.diagnosis import examine

    return [diagnosis.summary for diagnosis in examine(_jobs("records", records))]
