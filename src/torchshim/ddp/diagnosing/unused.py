"""Parameters that get no gradient, and a search for them that finds none."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from torchshim.ddp.diagnosing.findings import Finding, name_ranks, some_of
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.snapshot import Snapshot, context_of

_MAX_PARAMETERS = 1_000_000
_INDICES = re.compile(r"Parameter indices which did not receive grad for rank \d+:((?: \d{1,9})+)")
_NAMES = re.compile(r"Parameters which did not receive grad for rank \d+: (.+)")


@dataclass
class _Signs:
    indices: set[int] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    largest_bytes: int = 0
    varies: bool = False
    failed: bool = False

    def __bool__(self) -> bool:
        return bool(self.failed or self.largest_bytes or self.varies)


def _signs_in(records: list[Snapshot]) -> _Signs:
    signs, sizes = _Signs(), set()
    by_ready_order: dict[str, Snapshot] = {}
    for record in records:
        if (size := record.raw("unused_parameter_size")) is not None:
            sizes.add(size)
        if size:
            by_ready_order[record.raw("prev_iteration_grad_ready_order_indices")] = record
        signs.varies |= record.raw("can_set_static_graph") == 0
        signs.names.update(context_of(record).unused_names)
        text = record.raw("error") or context_of(record).exception or ""
        if "finished reduction" in text or "did not receive grad" in text:
            signs.failed = True
            signs.indices.update(int(n) for found in _INDICES.findall(text) for n in found.split())
            signs.names.update(
                n for found in _NAMES.findall(text) for n in found.strip().split(", ")
            )
    signs.failed |= bool(signs.names)
    signs.largest_bytes = max(0, *sizes, 0)
    signs.varies |= len(sizes) > 1
    for record in by_ready_order.values():
        if ready := record.grad_ready_order:
            signs.indices |= set(
                range(min(record.num_parameter_tensors or 0, _MAX_PARAMETERS))
            ) - set(ready)
    known = context_of(records[-1]).parameter_names
    signs.names.update(known[index] for index in signs.indices if index < len(known))
    return signs


def _unused(job: Job, signs: dict[int, _Signs]) -> Finding:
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
    return job.finding(
        "unused_parameters",
        "info" if handled else "error",
        signs,
        f"Parameters{which}{amount} got no gradient on {where}. {advice}",
        names=names,
        indices=indices,
        unused_bytes=size,
        only_on_some_steps=varies,
    )


def find_unused(job: Job) -> Iterator[Finding]:
    signs = {
        rank: found for rank, records in job.ranks.items() if (found := _signs_in(records.distinct))
    }
    latest = job.latest.values()
    if signs:
        yield _unused(job, signs)
    elif len(latest) == job.world_size and all(
        record.find_unused_parameters and not record.static_graph and record.avg_comm_time
        for record in latest
    ):
        steps = min(record.iteration or 0 for record in latest)
        yield job.finding(
            "needless_find_unused",
            "info",
            job.ranks,
            f"find_unused_parameters=True searches the graph at every step, and found nothing in "
            f"the samples of {steps} steps. Turn it off only if the loss uses every output of the "
            "model and no step skips a parameter: the search cannot see an output that the loss "
            "ignores, and such a model fails without the flag.",
            steps=steps,
            unused_bytes=0,
        )
