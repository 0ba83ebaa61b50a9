"""Whole batches of a dataset, gathered in C++ on the calling thread as each is asked for."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchshim._native import _ffi
from torchshim._native.handle import Handle
from torchshim._native.library import lib, take
from torchshim._torch import torch_wrapper
from torchshim.data.adapters.registry import Plan
from torchshim.data.columns import NativeColumns
from torchshim.data.indices import look_up


class Gatherer(Handle, struct="ts_gatherer"):
    """Gathers batches of up to `batch_size` rows, and reuses their memory once it is free."""

    _ptr: _ffi.ts_gatherer

    def __init__(self, columns: NativeColumns, batch_size: int, pin_memory: bool) -> None:
        self._own(lib.ts_gatherer_new(columns._ptr, batch_size, pin_memory))


class Gathering:
    """Keeps a dataset's native form, and the batches' memory, for as long as the dataset stays."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._plan: Plan | None = None

    def _make_plan(self) -> Plan:
        plan = Plan(self.dataset, has_routes=False)
        self._gatherers: dict[tuple[int, bool], Gatherer] = {}
        self._columns: NativeColumns | None = None
        self._plan = plan
        return plan

    def is_native(self) -> bool:
        plan = self._plan
        if plan is None or not plan.guards.hold_for_a_new_pass():
            plan = self._make_plan()
        return bool(plan.layout.columns)

    def _gatherer_for(self, plan: Plan, key: tuple[int, bool]) -> Gatherer:
        """Batches of many sizes share a pool for each power of two, and a larger one starts anew."""
        self._columns = self._columns or plan.to_native(fix_sizes=False)
        if key > max(self._gatherers, default=key):
            self._gatherers = {}
        self._gatherers[key] = gatherer = Gatherer(self._columns, 1 << key[0], key[1])
        return gatherer

    def gather(self, indices: bytes, pin_memory: bool) -> Any:
        """The batch, or None if torch's own code must make it or raise its error."""
        plan = self._plan
        if plan is None or not plan.guards.hold():
            plan = self._make_plan()
        layout, rows = plan.layout, indices
        for each in layout.picks:
            if not (picked := look_up(each, rows)):
                return None
            rows = picked
        if not (count := len(rows) >> 3) or not layout.columns:
            return None
        key = (count - 1).bit_length(), pin_memory
        gatherer = self._gatherers.get(key) or self._gatherer_for(plan, key)
        try:
            tensors = take(lib.ts_gatherer_gather(gatherer._ptr, rows, count), torch_wrapper())
        except IndexError:
            return None
        if tensors is None or (
            layout.checks
            and not all(check(np.frombuffer(rows, np.int64)) for check in layout.checks)
        ):
            self._plan = None  # the dataset has changed, so the next batch makes a new plan
            return None
        return plan.build(tensors)
