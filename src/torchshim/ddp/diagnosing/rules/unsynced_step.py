"""An optimizer step on gradients that were never all-reduced."""

from __future__ import annotations

from collections.abc import Iterator

from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.findings import who_does
from torchshim.ddp.diagnosing.rules.advice import place
from torchshim.ddp.diagnosing.rules.rule import Claim, Rule

_CAUSES = {
    "no_sync": "The last backward pass before it ran under no_sync. Run all micro-steps but the "
    "last under no_sync, each with its forward pass.",
    "bypassed": "No all-reduce followed the backward pass. Call the DDP model and not its .module.",
    "early": "The gradients were reduced after an earlier backward pass of the step, and not "
    "after the last. Reduce them after the last.",
    "late": "The gradients are reduced only after the step. Reduce them before it.",
    "never": "No gradients were reduced at all. Unless each rank is meant to train a model of its "
    "own, wrap the model in DistributedDataParallel.",
}


def find(case: Case) -> Iterator[Claim]:
    found = {
        rank: history.unsynced
        for rank, records in case.job.ranks.items()
        for history in records.histories
        if history.unsynced is not None
    }
    if found:
        cause, step, where = next(iter(found.values()))
        yield Claim(
            "info" if cause == "never" else "error",
            list(found),
            f"{who_does(found, 'steps', 'step')} the optimizer on gradients that were never "
            f"all-reduced{',' * bool(where)}{place(where)}",
            f"So the ranks' weights drift apart. {_CAUSES.get(cause, '')}",
            {"first_step": max(step, 1)},
            where=where,
        )


RULE = Rule("unsynced_step", find)
