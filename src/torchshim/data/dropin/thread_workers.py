"""Stands in for torch's worker processes, for a dataset that is native."""

from __future__ import annotations

import collections
import contextlib
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from torchshim._native.library import check, lib
from torchshim.data.dropin.reading_mode import BACKGROUND_BYTES
from torchshim.data.dropin.torch_iterators import OwnIterator, captured_error
from torchshim.data.dropin.worker import Report, Task
from torchshim.data.gathering import FrozenGathering
from torchshim.data.generators import set_state, state_of
from torchshim.data.indices import packed_rows
from torchshim.data.torch_internals import pinned


def _begin_thread(device: int | None) -> None:
    check(lib.ts_gather_on_one_thread())
    if device is not None:  # pinning would otherwise start a context on the first GPU
        torch.accelerator.set_device_index(device)


class ThreadWorkers(OwnIterator):
    """Takes the workers' tasks, keeps a generator for each worker, and returns the same reports.

    One thread makes the next batch while the loop uses the latest.
    """

    def __init__(self, settings: Any, gathering: FrozenGathering) -> None:
        self._gathering, self._lead = gathering, settings.num_workers * settings.prefetch_factor
        self._tasks = collections.deque[tuple[int, Task, bytes | None]]()
        self._ahead: Future[Any] | None = None  # for the first of the tasks
        super().__init__(settings)
        self._generators = [
            torch.Generator().manual_seed(self.base_seed + worker)
            for worker in range(settings.num_workers)
        ]
        for generator, mark in zip(self._generators, settings.worker_init_fn.marks, strict=True):
            if "torch" in mark:
                set_state(generator, mark["torch"])
        device = torch.accelerator.current_device_index() if self.pins else None
        self._thread = ThreadPoolExecutor(1, "torchshim-loader", _begin_thread, (device,))
        self._reset(settings, first_iter=True)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)
        self._turn = 0
        for _ in range(self._lead):
            self._add_task()
        for _, _, rows in self._tasks:
            self._gathering.prepare_for(rows)
        self._begin_next()

    def _add_task(self) -> None:
        with contextlib.suppress(StopIteration):
            task: Task = next(self._sampler_iter)
            self._tasks.append((self._turn, task, task and packed_rows(task[1])))
            self._turn = (self._turn + 1) % len(self._generators)

    def _begin_next(self) -> None:
        worker, _, rows = self._tasks[0] if self._tasks else (0, None, None)
        if rows and (self.pins or len(rows) // 8 * self._gathering.row_bytes >= BACKGROUND_BYTES):
            arguments = rows, self.pins, self._generators[worker]
            with contextlib.suppress(RuntimeError):  # Python is exiting, and starts no more work
                self._ahead = self._thread.submit(self._gathering.gather, *arguments)

    def _in_python(self, report: Report, indices: Any) -> None:
        generator, before = self._generators[report.worker], torch.get_rng_state()
        try:
            torch.set_rng_state(generator.get_state())
            self._gathering.require_unchanged()
            batch = self.open_fetcher().fetch(indices)
            report.batch = pinned(batch) if self.pins else batch
        except Exception:
            report.error = captured_error(report.worker)
        finally:
            generator.set_state(torch.get_rng_state())
            torch.set_rng_state(before)

    def _next_data(self) -> Report:  # type: ignore[override]
        if not self._tasks:
            raise StopIteration
        worker, task, rows = self._tasks[0]
        report, generator, ahead = Report(worker), self._generators[worker], self._ahead
        if task is not None:
            report.number, report.has_batch = task[0], True
            # A batch that the thread has not begun is quicker to make here, on all cores.
            if ahead is not None and not ahead.cancel():
                report.batch = ahead.result()
            elif rows is not None:
                report.batch = self._gathering.gather(rows, self.pins, generator)
            if report.batch is None:
                self._in_python(report, task[1])
            report.changes = {"torch": state_of(generator)} if self._gathering.draws else {}
        self._ahead = None
        self._tasks.popleft()
        self._add_task()
        self._begin_next()
        return report
