"""Gathers a dataset's batches by a `Plan`, and makes a new plan when the dataset changes."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from torchshim._common.numpy_arrays import Array
from torchshim.data.adapters.registry import Plan
from torchshim.data.columns import DatasetChanged
from torchshim.data.dataset_snapshot import DatasetSnapshot, NoSnapshot
from torchshim.data.guards import Guards
from torchshim.data.indices import index_example, index_type_of, packed_rows
from torchshim.data.layout_reader import LayoutReader

# Translating a dataset costs as much as many batches. So if it changes again within _SHORT_LIFE
# batches, the next _REST batches that would need a new plan are read in Python instead.
_SHORT_LIFE, _REST = 16, 128


class Gathering:
    """Gathers each batch from the dataset's current contents, as torch does without workers.

    `rows` arguments come from `packed_rows`. A result of None means that the caller must read the
    batch with torch's code, which also raises any error.
    """

    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        self.dataset, self.collate_fn = dataset, collate_fn
        self.spare_memory: list[Array] = []  # for snapshots
        self._plans: dict[object, Plan] = {}  # by the type of the indices
        self._index_type: object = int  # of the latest batch
        self._served, self._resting = _SHORT_LIFE, 0

    def _new_plan(self, index_type: object) -> Plan:
        plan = Plan(self.dataset, self.collate_fn, index_example(index_type))
        self._plans[index_type] = plan
        return plan

    def plan(self, index_type: object = None) -> Plan:
        """Returns a plan that is up to date for a new pass."""
        index_type = self._index_type = index_type or self._index_type
        self._served, self._resting, plan = _SHORT_LIFE, 0, self._plans.get(index_type)
        return plan if plan and plan.guards.hold_for_a_new_pass() else self._new_plan(index_type)

    def gather(self, rows: bytes, pin_memory: bool) -> Any:
        index_type = self._index_type = index_type_of(rows)
        if (plan := self._plans.get(index_type)) is None or not plan.guards.hold():
            if self._resting:
                self._resting -= 1
                return None
            plan = self._new_plan(index_type)
            self._resting = _REST * (self._served < _SHORT_LIFE and not plan.is_stock)
            self._served = 0
        self._served += 1
        try:
            return plan.reader and plan.reader.batch(rows, torch.default_generator, pin_memory)
        except DatasetChanged:
            self._plans.clear()
        except Exception:
            pass
        return None

    def gather_indices(self, indices: Any) -> Any:
        return None if (rows := packed_rows(indices)) is None else self.gather(rows, False)

    def job_for(self, rows: Array, size: int, batching: Any, pins: bool) -> Any:
        if (plan := self._plans.get(int)) is None or plan.reader is None:
            return None
        attributes, *others = plan.guards.lists
        guards = [*attributes, (batching, "batch_size", batching.batch_size)], *others
        self._served = _SHORT_LIFE if self._served > 1 else self._served
        return plan.reader.job_for(guards, rows, size, pins)


class FrozenGathering:
    """Gathers from a copy of the dataset made at construction, as torch's forked workers do.

    Raises `NoSnapshot` if the dataset cannot be copied.
    """

    def __init__(self, live: Gathering) -> None:
        self._live = live
        self._readers: dict[object, LayoutReader | None] = {}
        self._add(live._index_type)

    def _add(self, index_type: object) -> None:
        self._readers[index_type], self._plan = None, (plan := self._live.plan(index_type))
        if plan.reader is None:
            raise NoSnapshot("the dataset is not native")
        layout, snapshot = plan.reader.layout, DatasetSnapshot()
        layout.copied(snapshot)
        snapshot.take(self._live.spare_memory)
        try:
            self._readers[index_type] = LayoutReader(layout.copied(snapshot))
        except NoSnapshot as error:
            plan.why_no_snapshot = str(error)
            raise
        self._snapshot = snapshot
        self.row_bytes, self.draws = layout.bytes_per_row(), layout.program and layout.program.draws

    def prepare_for(self, rows: object) -> None:
        """Adds a reader for these indices' type, which is known only once a batch is drawn."""
        if isinstance(rows, bytes) and (index_type := index_type_of(rows)) not in self._readers:
            with contextlib.suppress(NoSnapshot):
                self._add(index_type)

    def gather(
        self, rows: bytes, pin_memory: bool, generator: torch.Generator = torch.default_generator
    ) -> Any:
        if (reader := self._readers.get(index_type_of(rows))) is None:
            return None
        with contextlib.suppress(Exception):
            return reader.batch(rows, generator, pin_memory)
        if self._plan.is_stock:
            with contextlib.suppress(Exception):
                return reader.batch_with_negative_rows(rows, pin_memory)
        return None

    def job_for(self, rows: Array, size: int, batching: Any, pins: bool) -> Any:
        guards, reader = Guards(), self._readers.get(int)
        guards.attribute(batching, "batch_size")
        return reader and reader.job_for(guards.lists, rows, size, pins)

    def require_unchanged(self) -> None:
        """Raises if the dataset changed since the copy, which torch's code cannot read."""
        if not (
            self._plan.is_stock
            or (self._plan.guards.hold_for_a_new_pass() and self._snapshot.is_current())
        ):
            raise RuntimeError(
                "this batch must be read in Python, but the dataset has changed since the loader "
                "took its copy for num_workers. Change it between passes, or use num_workers=0"
            )
