"""Whole batches of a dataset, gathered in C++ on the calling thread as each is asked for."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torchshim._arrays import Array
from torchshim._native import _ffi
from torchshim._native.handle import Handle
from torchshim._native.library import ffi, lib, take
from torchshim._torch import torch_wrapper
from torchshim.data.adapters.registry import Plan
from torchshim.data.columns import NativeColumns
from torchshim.data.indices import look_up_in


class Gatherer(Handle, struct="ts_gatherer"):
    """Gathers batches of up to `batch_size` rows, and reuses their memory once it is free."""

    _ptr: _ffi.ts_gatherer

    def __init__(self, columns: NativeColumns, batch_size: int, pin_memory: bool) -> None:
        self._own(lib.ts_gatherer_new(columns._ptr, batch_size, pin_memory))


@functools.cache
def _address_of_gather() -> int:
    return int(ffi.cast("uintptr_t", ffi.addressof(_ffi.lib, "ts_gatherer_gather")))


class _Native:
    """A dataset's plan, and the memory of its batches."""

    def __init__(self, dataset: Any) -> None:
        self.plan = Plan(dataset, has_routes=False)
        self.columns: NativeColumns | None = None  # made for the first batch
        self.picks: list[Callable[[bytes], bytes | None]] = []
        self._gatherers: dict[tuple[int, bool], Gatherer] = {}
        self.latest: tuple[int, bool, Any] = 0, False, None  # a size in bytes, pinning, a gatherer

    def prepare(self, size: int, pin_memory: bool) -> None:
        """Batches share a pool for each power of two. A larger one frees the pools before it."""
        if self.columns is None:
            self.picks = list(map(look_up_in, self.plan.layout.picks))
            self.columns = self.plan.to_native(fix_sizes=False)
        if (key := ((size // 8 - 1).bit_length(), pin_memory)) not in self._gatherers:
            if key > max(self._gatherers, default=key):
                self._gatherers = {}
            self._gatherers[key] = Gatherer(self.columns, 1 << key[0], pin_memory)
        self.latest = size, pin_memory, self._gatherers[key]._ptr


class Gathering:
    """Keeps a dataset's native form for as long as the dataset stays as it is."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._native: _Native | None = None

    def is_native(self) -> bool:
        if self._native is None or not self._native.plan.guards.hold_for_a_new_pass():
            self._native = _Native(self.dataset)
        return bool(self._native.plan.layout.columns)

    def gather(self, rows: Any, pin_memory: bool) -> Any:
        """The batch for the bytes of int64 rows, or None to leave it, or its error, to torch."""
        native = self._native
        if native is None or not native.plan.guards.hold():
            native = self._native = _Native(self.dataset)
        plan, (size, pins, gatherer) = native.plan, native.latest
        if size != len(rows) or pins != pin_memory or gatherer is None:
            if not (rows and plan.layout.columns):
                return None
            native.prepare(len(rows), pin_memory)
            size, _, gatherer = native.latest
        for pick in native.picks:
            if (rows := pick(rows)) is None:
                return None
        try:
            tensors = take(lib.ts_gatherer_gather(gatherer, rows, size >> 3), torch_wrapper())
        except IndexError:
            return None
        if tensors is None or (plan.layout.checks and not plan.layout.holds_for(rows)):
            self._native = None  # the dataset has changed, so the next batch makes a new plan
            return None
        return plan.build(tensors)

    def job_for(self, rows: Array, size: int, batching: Any) -> tuple[Any, ...] | None:
        """The same steps for `bridge/planned_batches.c`, for more batches like the latest."""
        native = self._native
        if native is None or native.plan.layout.checks or native.latest[0] != 8 * size:
            return None
        plan, gatherer = native.plan, native.latest[2]
        return (
            (*plan.guards.attributes, (batching, "batch_size", batching.batch_size)),
            tuple(plan.guards.lists),
            plan.guards.checks_hold if plan.guards.at_each_batch else None,
            rows.ctypes.data,
            8 * size,
            tuple(native.picks),
            _address_of_gather(),
            int(ffi.cast("uintptr_t", gatherer)),
            torch_wrapper(),
            None if plan.build is list else plan.build,
            (rows, gatherer, plan),  # which own those addresses
        )
