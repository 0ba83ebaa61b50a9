"""Gradient accumulation in which every micro-step is all-reduced."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from torchshim.ddp.diagnosing.analyses.input_times import shows_all_ranks
from torchshim.ddp.diagnosing.analyses.lines import costliest_line, profile
from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.findings import ms
from torchshim.ddp.diagnosing.matrices import Matrix, blank, highest, lowest
from torchshim.ddp.diagnosing.rules.advice import place
from torchshim.ddp.diagnosing.rules.rule import Claim, Rule, always
from torchshim.ddp.diagnosing.timings import Timings
from torchshim.ddp.recording.record_format import STEP_TIMES
from torchshim.ddp.recording.stacks import users_frames

_FLOOR_MS = 5.0
_SHARE_OF_STEP = 0.1
# Before an all-reduce, a CPU copies the gradients into buckets, which shows as `backward`.
_COPIED_BYTES_A_MS = 4e6
_ADVICE = {
    "ddp": "Run all but the last before optimizer.step() under model.no_sync(), each with its "
    "forward pass.",
    "replicate": "Call model.set_requires_gradient_sync(False), which is replicate's no_sync, "
    "for all but the last before optimizer.step().",
}


def _last_waits(case: Case, timings: Timings, rows: Matrix) -> Matrix:
    """Each rank's wait in each step's last all-reduce, which has a row of its own."""
    waits = blank(len(timings.ranks), len(rows))
    for index, rank in enumerate(timings.ranks):
        for history in case.job.ranks[rank].histories:
            _, columns, own = np.intersect1d(rows, history.counts[:, 0], return_indices=True)
            waits[index, columns] = history.times_ms[own, STEP_TIMES.index("wait")]
    return waits


def find(case: Case) -> Iterator[Claim]:
    job, timings = case.job, case.usual
    if timings is None or timings.rows is None or not shows_all_ranks(job, timings):
        return
    first, last = timings.rows
    if (count := int(np.median(last - first)) + 1) < 2 or job.kind not in _ADVICE:
        return
    # The ranks would still meet once, when the last of them has done all its micro-steps.
    needed = highest(timings.busy) + lowest(_last_waits(case, timings, last))
    wait_ms = float(np.nanmean(timings.step_ms - needed))
    size = max(record.total_parameter_size_bytes or 0 for record in job.latest.values())
    is_on_cpu = all(history.device == "cpu" for history in job.histories)
    gain_ms = wait_ms + (count - 1) * size / _COPIED_BYTES_A_MS * is_on_cpu
    step_ms = timings.mean_step_ms
    if not wait_ms >= max(_FLOOR_MS, _SHARE_OF_STEP * step_ms):
        return
    sites = {s: t for s, t in profile(job, timings).items() if s.phase in ("backward", "wait")}
    statements = {frame for site in sites for frame in users_frames(site.where)[-1:]}
    if len(statements) > 1 and any(map(job.runs_beside, case.group.timings)):
        return  # the passes train different models, as in a GAN, so are not micro-steps
    where = line.where if (line := costliest_line(sites)) else []
    yield Claim(
        "warning",
        [],
        f"Each of the {count} micro-steps of a step is all-reduced{place(where)}, where no_sync "
        "would leave only the last",
        f"The other {count - 1} cost {ms(gain_ms)} of the step's {ms(step_ms)}. "
        f"{_ADVICE[job.kind]}",
        {"micro_steps": count, "step_ms": round(step_ms, 3)},
        phase="wait",
        where=where,
        gain_ms=gain_ms,
    )


RULE = Rule("redundant_sync", find, supersedes={"comm_bound": always})
