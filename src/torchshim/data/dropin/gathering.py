"""Whole batches of a dataset, gathered in C++ on the calling thread."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from torchshim._arrays import Array
from torchshim._native import _ffi
from torchshim._native.handle import Handle
from torchshim._native.library import ffi, lib, take
from torchshim._torch import torch_wrapper
from torchshim.data.columns import NativeColumns
from torchshim.data.nesting import Nest

_MAX_WATCHED_TENSORS = 32


class Gatherer(Handle, struct="ts_gatherer"):
    """Gathers batches of up to `batch_size` rows, and reuses their memory once it is free."""

    _ptr: _ffi.ts_gatherer

    def __init__(self, columns: NativeColumns, batch_size: int, pin_memory: bool) -> None:
        self._own(lib.ts_gatherer_new(columns._ptr, batch_size, pin_memory))

    def gather(self, rows: Array) -> list[tuple[torch.Tensor, ...]]:
        batches: list[tuple[torch.Tensor, ...]] = take(
            lib.ts_gatherer_gather(self._ptr, ffi.from_buffer(rows), rows.size), torch_wrapper()
        )
        return batches


class Gathering:
    """A dataset as it was at the start of a pass."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self._columns: NativeColumns | None = None
        self._gatherers: dict[tuple[int, bool], Gatherer] = {}
        parts = {id(part): part for column in nest.columns for part in column.parts}.values()
        tensors = [part for part in parts if isinstance(part, torch.Tensor)]
        # Batches that were gathered ahead are dropped when one of these is written to.
        self.may_gather_ahead = len(tensors) <= _MAX_WATCHED_TENSORS and not any(
            tensor.is_inference() for tensor in tensors
        )
        self.watched = tensors if self.may_gather_ahead else []

    def gather(self, run: Any, pin_memory: bool) -> list[Any]:
        """At least the first batch of a run, or none if that has other indices than rows'."""
        if not isinstance(run, np.ndarray) or run.dtype != np.int64:
            return []
        count, width = run.shape
        # Batches of many sizes share a few pools of memory.
        key = width if count > 1 else 1 << (width - 1).bit_length(), pin_memory
        if (gatherer := self._gatherers.get((width, pin_memory), self._gatherers.get(key))) is None:
            self._columns = self._columns or self.nest.to_native(fix_sizes=False)
            gatherer = self._gatherers[key] = Gatherer(self._columns, *key)
        try:
            return list(map(self.nest.build, gatherer.gather(run)))
        except IndexError:
            return self.gather(run[:1], pin_memory) if count > 1 else []


class GatheringCache:
    """Keeps a dataset's native form, and the batches' memory, from one pass to the next."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._gathering: Gathering | None = None

    def refreshed(self) -> Gathering | None:
        """None if the dataset cannot be gathered in C++."""
        if self._gathering is None or not self._gathering.nest.is_current():
            self._gathering = Gathering(Nest(self.dataset))
        return self.latest()

    def latest(self) -> Gathering | None:
        if self._gathering is None:
            return self.refreshed()
        return self._gathering if self._gathering.nest.columns else None

    def __getstate__(self) -> dict[str, Any]:
        return {"dataset": self.dataset, "_gathering": None}
