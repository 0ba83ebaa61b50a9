"""The signs in DDP's maps and errors that some parameters get no gradient."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.snapshot import Snapshot, context_of

_MAX_PARAMETERS = 1_000_000
_INDICES = re.compile(r"Parameter indices which did not receive grad for rank \d+:((?: \d{1,9})+)")
_NAMES = re.compile(r"Parameters which did not receive grad for rank \d+: (.+)")


@dataclass
class Signs:
    indices: set[int] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    largest_bytes: int = 0
    varies: bool = False
    failed: bool = False

    def __bool__(self) -> bool:
        return bool(self.failed or self.largest_bytes or self.varies)


def _signs_in(records: list[Snapshot]) -> Signs:
    signs, sizes = Signs(), set()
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


def unused_signs(job: Job) -> dict[int, Signs]:
    """By rank, for the ranks that show any sign of unused parameters."""
    found = {rank: _signs_in(records.distinct) for rank, records in job.ranks.items()}
    return {rank: signs for rank, signs in found.items() if signs}
