"""A search for unused parameters that finds none."""

from __future__ import annotations

from collections.abc import Iterator

from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.rules.rule import Claim, Rule


def find(case: Case) -> Iterator[Claim]:
    job, latest = case.job, case.job.latest.values()
    if len(latest) == job.world_size and all(
        record.find_unused_parameters and not record.static_graph and record.avg_comm_time
        for record in latest
    ):
        steps = min(record.iteration or 0 for record in latest)
        yield Claim(
            "info",
            list(job.ranks),
            "find_unused_parameters=True searches the graph at every step, and found nothing in "
            f"the samples of {steps} steps",
            "Turn it off only if the loss uses every output of the model and no step skips a "
            "parameter: the search cannot see an output that the loss ignores, and such a model "
            "fails without the flag.",
            {"steps": steps, "unused_bytes": 0},
        )


RULE = Rule("needless_find_unused", find)
