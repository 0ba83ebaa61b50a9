"""Resuming from a state that another rank has saved."""

from __future__ import annotations

from torch.utils.data import DistributedSampler

from torchshim.data.dropin.inspection import Inspection
from torchshim.data.dropin.order import Mark
from torchshim.data.dropin.resume_state import ResumeState
from torchshim.data.dropin.worker import stream_mark_in
from torchshim.data.samplers import Sampler
from torchshim.data.variables import only_generators


def usable_mark(saved: ResumeState, loader: Inspection, restored: set[str]) -> Mark:
    """The reader's mark, reduced for another rank's state to generators that are seeded alike."""
    mark = saved.reader
    if saved.randomness["rank"] == loader.rank:
        return mark
    if loader.workers and loader.seed_generator not in restored:
        return {"is_kept": mark.get("is_kept")}
    workers = [] if loader.is_stream else list(map(only_generators, mark.get("workers", ())))
    return {key: value for key, value in mark.items() if key != "stream"} | {"workers": workers}


def require_same_order(
    saved: ResumeState, order: Mark, loader: Inspection, restored: set[str]
) -> None:
    """Raises ValueError unless the saved count of batches says where this rank stood."""
    uses = {*order["uses"], *saved.reader.get("stream", {}).get("uses", ())}
    if any(stream_mark_in(mark).get("uses") for mark in saved.reader.get("workers", ())):
        uses.add(loader.seed_generator)
    stateful, pending = loader.order_variables.stateful.values(), order["pending"]
    if uses - restored:
        cause = "its order comes from a generator that this rank seeds otherwise"
    elif not all(isinstance(each, (Sampler, DistributedSampler)) for each in stateful) or (
        any(order.get("attributes", ())) and loader.samplers_rank is None
    ):
        cause = "its sampler has a state of its own"
    elif not loader.is_stream and pending and pending[0] != saved.batches:
        cause = "its workers gave their batches out of order"
    else:
        return
    raise ValueError(
        f"the state is another rank's, and {cause}, so resuming would miss or repeat rows. Save "
        f"and load each rank's own state, as torch.distributed.checkpoint does"
    )
