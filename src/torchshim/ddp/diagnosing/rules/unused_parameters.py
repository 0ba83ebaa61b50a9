"""Parameters that get no gradient."""

from __future__ import annotations

from collections.abc import Iterator

from torchshim.ddp.diagnosing.analyses.unused import unused_signs
from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.findings import name_ranks, some_of
from torchshim.ddp.diagnosing.rules.rule import Claim, Rule, always


def find(case: Case) -> Iterator[Claim]:
    if not (signs := unused_signs(case.job)):
        return
    names = sorted(set().union(*(found.names for found in signs.values())))
    indices = sorted(set().union(*(found.indices for found in signs.values())))
    size, varies = (
        max(s.largest_bytes for s in signs.values()),
        any(s.varies for s in signs.values()),
    )
    # Unless find_unused_parameters or static_graph is on, the next step fails.
    handled = not any(found.failed for found in signs.values())
    which = f" {some_of(names)}" if names else f" at indices {some_of(indices)}" if indices else ""
    amount = f" ({size:,} bytes)" if size else ""
    where = name_ranks(signs) + (" in some steps" if varies else "")
    if not handled:
        advice = "Use them in the loss, freeze them, or pass find_unused_parameters=True."
    elif varies:
        advice = "Keep find_unused_parameters=True: without it, such a step would fail."
    else:
        advice = "The job's settings handle this. If they are never used, freeze or remove them."
    yield Claim(
        "info" if handled else "error",
        list(signs),
        f"Parameters{which}{amount} got no gradient on {where}",
        advice,
        {"names": names, "indices": indices, "unused_bytes": size, "only_on_some_steps": varies},
    )


RULE = Rule("unused_parameters", find, supersedes={"needless_find_unused": always})
