"""A line outside the model and the optimizer that takes much of each step, on every rank."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from torchshim.ddp.diagnosing.analyses.details import detail
from torchshim.ddp.diagnosing.analyses.lines import Blame, Profile, costliest_line
from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.findings import ms
from torchshim.ddp.diagnosing.phases import phase_named
from torchshim.ddp.diagnosing.rules.advice import advice_for, at, every_rank
from torchshim.ddp.diagnosing.rules.rule import Claim, Rule
from torchshim.ddp.recording.stacks import users_frames

_FLOOR_MS = 8.0
_SHARE_OF_STEP = 0.2
_MIN_STEPS = 8


def find(case: Case) -> Iterator[Claim]:
    times, timings = case.input_times, case.before_drift
    if times is None or timings is None or len(timings.steps) < _MIN_STEPS:
        return
    least_ms = max(_FLOOR_MS, (_SHARE_OF_STEP + timings.cpu_wait_share) * times.step_ms)
    # Group the sites by the statement in the training loop. A framework's whole loop runs inside
    # one of the user's lines, so there they are grouped by the framework's function.
    statements: dict[object, Profile] = collections.defaultdict(dict)
    for site, time in times.sites.items():
        if own := users_frames(site.where):
            is_framework = site.is_in_framework and site.phase != "data"
            statements[site.phase, site.where[0] if is_framework else own[-1]][site] = time
    for sites in sorted(statements.values(), key=lambda sites: -sum(sites.values())):
        if (line := costliest_line(sites)) is None or line.ms < least_ms:
            continue
        phase = phase_named(timings, line.site.phase)
        blamed = Blame(line, bool(detail(case.job, timings, "gc").mean() / 1000 > line.ms / 2))
        yield Claim(
            "warning",
            [],
            f"{every_rank(case.job)} spends {line.ms / times.step_ms:.0%} of a step "
            f"{at(phase, blamed)}",
            f"That is {ms(line.ms)} of {ms(times.step_ms)}. {advice_for(phase, blamed)}",
            {"line_ms": round(line.ms, 3), "step_ms": round(times.step_ms, 3)},
            where=line.where,
            cause="gc" if blamed.is_gc else None,
            gain_ms=line.ms,
            is_limit=True,
        )


RULE = Rule("slow_line", find)
