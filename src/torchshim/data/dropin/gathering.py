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
_MAX_BATCHES_AHEAD = 256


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
            return list(map(self.nest.build, gatherer.gather(np.ascontiguousarray(run))))
        except IndexError:
            return self.gather(run[:1], pin_memory) if count > 1 else []


class Ahead:
    """Batches that were gathered before their turn. A write to the dataset's tensors drops them."""

    def __init__(self, gathering: Gathering, pin_memory: bool) -> None:
        self._gathering, self._pin_memory = gathering, pin_memory
        parts = {id(part): part for column in gathering.nest.columns for part in column.parts}
        self._tensors = [part for part in parts.values() if isinstance(part, torch.Tensor)]
        self._can_watch = len(self._tensors) <= _MAX_WATCHED_TENSORS and not any(
            tensor.is_inference() for tensor in self._tensors
        )
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._ready: list[Any] = []  # in reverse order

    def take(self) -> Any:
        """The next batch, or None."""
        for tensor, version in self._versions:
            if tensor._version != version:
                self._ready, self._can_watch = [], False  # the loop will probably write again
        return self._ready.pop() if self._ready else None

    def start(self, run: Any) -> Any:
        """The first batch of a run, or None if it has other indices than rows'."""
        run = run[: _MAX_BATCHES_AHEAD if self._can_watch else 1]
        self._versions = [(t, t._version) for t in self._tensors] if len(run) > 1 else []
        self._ready = self._gathering.gather(run, self._pin_memory)[::-1]
        return self._ready.pop() if self._ready else None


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
