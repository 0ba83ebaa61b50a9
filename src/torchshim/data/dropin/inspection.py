"""What a `DataLoader`'s batches depend on: its settings, samplers, splits and generators."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from torchshim._common.argument_checks import overrides
from torchshim.data.batch_iterator import Transform
from torchshim.data.dropin import known_samplers
from torchshim.data.dropin.reading_mode import Mode
from torchshim.data.dropin.sampler_attributes import SamplerAttributes
from torchshim.data.dropin.sampler_chain import attributes_of, samplers_in
from torchshim.data.dropin.torch_iterators import index_sampler_of, is_stream, seed_generator_of
from torchshim.data.generators import GLOBAL_NAMES
from torchshim.data.ranks import this_rank
from torchshim.data.samplers import Sampler
from torchshim.data.variables import Variables, epoch_of, has_state, variables_of_dataset

_BATCHING = "batch_size", "drop_last", "num_replicas"
# Compared only for torch's samplers; a user's may change them.
_SHUFFLING = "seed", "shuffle", "replacement"
_FRAMEWORKS = "accelerate", "lightning", "lightning_fabric", "pytorch_lightning"


def _draws_unseen(sampler: Any) -> bool:
    """Whether a sampler runs code that may draw from any generator."""
    if isinstance(sampler, (list, tuple, range, np.ndarray, torch.Tensor)):
        return False
    if isinstance(sampler, Sampler):
        return overrides(sampler, Sampler, "__iter__")
    if known_samplers.draws_on_a_gpu(sampler):
        return True
    is_stock = known_samplers.chunks_of(sampler) or known_samplers.is_stock_batching(sampler)
    return not is_stock and type(sampler).__module__.partition(".")[0] not in _FRAMEWORKS


class Inspection:
    """What a loader's batches depend on at this moment. It keeps no reference to the loader."""

    def __init__(self, loader: Any, mode: Mode, transform: Transform | None) -> None:
        self.mode, self.transform, self.is_stream = mode, transform, is_stream(loader)
        self.workers = 0 if mode.is_inline else loader.num_workers
        self.index_sampler = batching = index_sampler_of(loader)
        self.dataset, self.samplers = loader.dataset, samplers_in(batching)
        self._sampler = batching.sampler if known_samplers.is_stock_batching(batching) else batching
        is_ours = isinstance(self._sampler, Sampler) and not _draws_unseen(self._sampler)
        self.our_sampler: Sampler | None = self._sampler if is_ours else None
        # The user's own samplers that have no `state_dict`.
        self.stateless_samplers = [
            s for s in self.samplers if _draws_unseen(s) and not has_state(s)
        ]
        self.sampler_attributes: list[SamplerAttributes] = []  # one for each, set by the resumer
        self.loaders_generator = loader.generator
        self.order_variables = self._find_order_variables(loader)
        self.seed_generator = self.order_variables.name_of(seed_generator_of(loader))
        self.variables = self.order_variables
        if transform is not None:
            self.variables |= Variables.of({"transform": transform}, GLOBAL_NAMES)
        # A dataset with code of its own may stop being native at any batch, and then draw.
        if not (mode.is_stock or loader.num_workers):
            collate_fn = vars(loader)["collate_fn"]
            self.variables |= variables_of_dataset(self.dataset, collate_fn, self.is_stream)

    def _find_order_variables(self, loader: Any) -> Variables:
        stock = [each for each in self.samplers if known_samplers.chunks_of(each)]
        sources = list(map(known_samplers.source_generator, stock))
        sources += [seed_generator_of(loader)] * (loader.num_workers and not self.mode.is_stock)
        is_unseen = not self.workers if self.is_stream else any(map(_draws_unseen, self.samplers))
        names = GLOBAL_NAMES if is_unseen else ["torch"] * (torch.default_generator in sources)
        roots = {"of the loader": loader.generator, "sampler": self.index_sampler}
        variables = Variables.of(roots, names, skipped=[self.dataset])
        variables.roots = {}
        others = [each for each in self.samplers if each is not self.our_sampler]
        holders = {f"epoch {i}": each for i, each in enumerate(others)}
        holders |= {} if self.mode.is_stock else {"epoch dataset": self.dataset}
        variables.epoch_holders = {k: v for k, v in holders.items() if epoch_of(v) is not None}
        stateful = filter(has_state, others)
        variables.stateful = {f"state sampler {i}": each for i, each in enumerate(stateful)}
        return variables

    @functools.cached_property
    def samplers_generators(self) -> list[str]:
        held = (attributes_of(sampler).get("generator") for sampler in self.samplers)
        return [name for name in map(self.variables.name_of, held) if name and name != "torch"]

    @property
    def samplers_may_draw_all_along(self) -> bool:
        return any(_draws_unseen(s) or getattr(s, "replacement", False) for s in self.samplers)

    @property
    def split_roots(self) -> dict[str, Any]:
        return {"dataset": self.dataset, "sampler": self._sampler}

    @property
    def order_may_be_random(self) -> bool:
        return self.is_stream or not known_samplers.needs_no_generator(self._sampler)

    @property
    def may_differ_by_rank(self) -> bool:
        return self.order_may_be_random or not self.mode.is_stock or self.transform is not None

    @property
    def samplers_rank(self) -> int | None:
        """The rank of the sampler that shards the dataset, or None if no sampler does."""
        for sampler in self.samplers:
            rank, replicas = (getattr(sampler, name, None) for name in ("rank", "num_replicas"))
            if type(rank) is int and type(replicas) is int and replicas > 1:
                return rank
        return None

    @functools.cached_property
    def rank(self) -> int:
        return this_rank(self.samplers_rank)

    def settings(self) -> dict[str, Any]:
        """The settings that must match for a saved batch count to be valid."""
        has_rows = hasattr(self.dataset, "__len__") and not self.is_stream
        settings = {
            "rows": len(self.dataset) if has_rows else None,
            "samplers": [type(sampler).__name__ for sampler in self.samplers],
        }
        is_stock = known_samplers.chunks_of(self._sampler) is not None
        for sampler in reversed(self.samplers):
            for name in _BATCHING + _SHUFFLING if is_stock else _BATCHING:
                if type(value := getattr(sampler, name, None)) in (int, bool):
                    settings[name] = value
        return settings
