"""A job that has become slower than a baseline run."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import numpy as np

from torchshim.ddp.diagnosing.analyses.lines import Line, costliest_line, growth, profile
from torchshim.ddp.diagnosing.baselines import Comparison
from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.findings import ms
from torchshim.ddp.diagnosing.phases import phase_named
from torchshim.ddp.diagnosing.rules.advice import place
from torchshim.ddp.diagnosing.rules.rule import Claim, Rule
from torchshim.ddp.reading.history import Site


def _lines(site: Site) -> object:
    return site.phase, *((frame.function, frame.line) for frame in site.where)


def _functions(site: Site) -> object:
    return site.phase, *(frame.function for frame in site.where)


def _line_that_grew(now: Case, before: Case, part: str) -> Line | None:
    """Matches sites by line and then by function, as lines may have moved since the baseline."""
    new, old = (profile(case.job, case.steady) for case in (now, before))
    usual = dict.fromkeys(new, 0.0)
    for key_of in (_lines, _functions):
        earlier = collections.defaultdict(list)
        for site in old:
            earlier[key_of(site)].append(site)
        for site in sorted(new, key=lambda site: new[site] - usual[site]):
            for match in earlier[key_of(site)]:
                common = min(new[site] - usual[site], old[match])
                usual[site], old[match] = usual[site] + common, old[match] - common
    parts = ("wait", "backward") if part == "wait" else (part,)
    own = {site: time for site, time in new.items() if site.phase in parts}
    cells = ~np.isnan(now.steady.phases["forward"])
    return costliest_line(growth(now.job, now.steady, cells, own, usual))


def find(case: Case) -> Iterator[Claim]:
    if (before := case.baseline) is None:
        return
    comparison = Comparison(case, before)
    if not comparison.is_slower or comparison.is_within_noise:
        return
    new, old = comparison.new, comparison.old
    name = max(new.phases_ms, key=lambda name: new.phases_ms[name] - old.phases_ms[name])
    phase = phase_named((before if case.timings.is_timeline else case).timings, name)
    line = _line_that_grew(case, before, name)
    where = line.where if line else []
    yield Claim(
        "warning",
        [],
        f"A step is {comparison.loss_ms / old.step_ms:.0%} slower than the baseline's, "
        f"{phase.where}{',' * bool(where)}{place(where)}",
        f"It takes {comparison.change}. The phase '{name}' went from {ms(old.phases_ms[name])} to "
        f"{ms(new.phases_ms[name])} on the rank that the others wait for. {phase.advice}",
        {
            "step_ms": round(new.step_ms, 3),
            "baseline_step_ms": round(old.step_ms, 3),
            "baseline_run": before.job.run,
            "phase_change_ms": {
                n: round(t - old.phases_ms[n], 3) for n, t in new.phases_ms.items()
            },
        },
        phase=name,
        where=where,
        gain_ms=comparison.loss_ms,
    )


RULE = Rule("regression", find)
