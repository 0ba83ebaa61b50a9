"""Decides how a `DataLoader`'s next pass makes its batches, and puts that into words."""

from __future__ import annotations

import multiprocessing
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from torchshim.data.adapters.registry import Plan
from torchshim.data.dataset_snapshot import DatasetSnapshot, NoSnapshot
from torchshim.data.dropin.known_samplers import is_stock_batching
from torchshim.data.dropin.sampler_chain import samplers_in
from torchshim.data.dropin.torch_iterators import has_own_iterator, index_sampler_of, keeps_workers
from torchshim.data.gathering import Gathering
from torchshim.data.indices import is_row_number, type_of_index
from torchshim.data.refusal import NotNative, line_of, name_of
from torchshim.data.variables import epoch_of, has_state

# Handing a smaller batch over from another thread takes longer than making it.
BACKGROUND_BYTES = 256 << 10


class Mode(NamedTuple):
    refusal: NotNative | None
    is_stock: bool = False  # the dataset has no code of its own (see `Plan`), nor a worker_init_fn
    is_inline: bool = False  # each batch is gathered on the loop's thread when it is asked for
    why_processes: str | None = None  # why a native loader starts torch's workers, if it does

    def explanation(self, loader: Any) -> str:
        if self.refusal is not None:
            return str(self.refusal)
        what = "the dataset's arrays" if self.is_stock else "what the dataset's code reads"
        start = f"Native: whole batches are gathered from {what}"
        if self.why_processes is not None:
            return (
                f"{start}, in torch's worker processes because {self.why_processes}. With "
                f"num_workers=0 it needs none, which is usually faster."
            )
        if not loader.num_workers:
            return f"{start}, as each is asked for."
        return f"{start}, as torch's workers would make them. No worker process is started."


def _refusal_of_settings(loader: Any) -> NotNative | None:
    if has_own_iterator(loader):
        line = line_of(type(loader)._get_iterator)
        return NotNative(f"{name_of(loader)} makes its own iterator", "Use torch's.", line)
    # With a BatchSampler as `sampler`, the dataset is indexed with each whole list of indices.
    is_converting = vars(loader)["collate_fn"] is data.default_convert
    has_batches = is_converting and is_stock_batching(loader.sampler)
    if vars(loader)["batch_sampler"] is None and not has_batches:
        return NotNative("with batch_size=None there are no batches to gather", "Set batch_size.")
    if vars(loader)["batch_sampler"] is not None and is_converting:
        return NotNative("its collate_fn does not stack the rows", "Use the default one.")
    return None


def _why_processes(loader: Any) -> str | None:
    """The reason why the loader's settings need real worker processes, or None."""
    context = loader.multiprocessing_context or multiprocessing
    method = context.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
    if method != "fork":
        return f"they start by {method}, which may give them another dataset"
    has_own_state = has_state(loader.dataset) or epoch_of(loader.dataset) is not None
    if loader.persistent_workers and has_own_state:
        return "each keeps the dataset's state or epoch"
    return None


def _with_workers(loader: Any, plan: Plan) -> Mode:
    assert plan.reader is not None
    layout, snapshot = plan.reader.layout, DatasetSnapshot()
    if loader.worker_init_fn is not None:  # it may change even a dataset without code of its own
        return Mode(None, why_processes="worker_init_fn must run in them")
    try:
        layout.copied(snapshot)
        snapshot.require_small()
        why = None if plan.is_stock else plan.why_no_snapshot or _why_processes(loader)
        if any(map(snapshot.is_shared, plan.guards.constants)):
            why = "the dataset computes with shared memory, which may change at any time"
    except NoSnapshot as error:
        why = str(error)
    if why is not None:
        return Mode(None, plan.is_stock, why_processes=why)
    batching = index_sampler_of(loader)
    rows = size if type(size := getattr(batching, "batch_size", None)) is int else 1
    is_large = rows * layout.bytes_per_row() >= BACKGROUND_BYTES or loader.pin_memory
    draws = layout.program is not None and layout.program.draws
    return Mode(
        None, plan.is_stock, not (is_large or draws or snapshot.list_bytes or snapshot.has_proofs)
    )


def _index_type(loader: Any) -> Any:
    """The type of the sampler's indices, or None if only drawing one would show it."""
    sampler = samplers_in(index_sampler_of(loader))[-1]
    indices = sampler.indices if type(sampler) is data.SubsetRandomSampler else sampler
    is_listed = isinstance(indices, (list, tuple, np.ndarray, torch.Tensor)) and len(indices)
    return type_of_index(indices[0]) if is_listed and is_row_number(indices[0]) else None


def would_be_native(loader: Any) -> bool:
    """Whether a torch loader would be native. Needs no C++ and runs none of the dataset's code."""
    if _refusal_of_settings(loader) is not None:
        return False
    return Plan(loader.dataset, loader.collate_fn, makes_trials=False).reader is not None


def mode_of(loader: Any, gathering: Gathering) -> Mode:
    if (refusal := _refusal_of_settings(loader)) is not None:
        return Mode(refusal)
    if (plan := gathering.plan(_index_type(loader))).reader is None:
        mode = Mode(plan.refusal)
    else:
        mode = (
            _with_workers(loader, plan) if loader.num_workers else Mode(None, plan.is_stock, True)
        )
    # Persistent workers keep the mode they started in, even if the dataset has changed.
    kept = keeps_workers(loader)
    return mode if kept is None else mode._replace(is_inline=not kept)
