"""Takes batches from torch's worker processes, and keeps what the workers report with them."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

from torchshim.data.cursor import Progress
from torchshim.data.dataset_snapshot import NoSnapshot
from torchshim.data.dropin.order import Mark, Order
from torchshim.data.dropin.readers import Feed, Reader, Start
from torchshim.data.dropin.reading_mode import Mode
from torchshim.data.dropin.thread_workers import ThreadWorkers
from torchshim.data.dropin.torch_iterators import (
    feed_of,
    index_sampler_of,
    is_stream,
    kept_iterator,
    next_from_workers,
    with_profiler_mark,
)
from torchshim.data.dropin.worker import Report, WorkerStart
from torchshim.data.gathering import FrozenGathering, Gathering


class _WorkerFeed(Feed):
    """A `Feed` of tasks that also keeps each worker's mark as of the latest batch handed out."""

    def __init__(self, order: Order, seeding: bytes | None, marks: list[Mark], turn: int) -> None:
        super().__init__(order, seeding)
        self.marks, self.turn = marks, turn
        self._skipped_turns = turn
        self.unanswered_skips = turn
        self.latest: Report | None = None  # not yet in the marks, since the user may not have it

    def __next__(self) -> Any:
        if self._skipped_turns:
            self._skipped_turns -= 1
            return None
        number = self._next_number()
        return number, self.order.waiting[number][0]

    def with_report(self, report: Report | None) -> tuple[list[Mark], int]:
        if report is None or report.number is None:
            return self.marks, self.turn
        marks = self.marks.copy()
        marks[report.worker] = marks[report.worker] | report.changes
        return marks, (report.worker + 1) % len(marks)

    def take(self, report: Report | None) -> None:
        self.marks, self.turn = self.with_report(self.latest)
        if self.latest is not None and self.latest.number is not None:
            self.order.waiting.pop(self.latest.number, None)
        self.latest = report
        if report is not None and report.number is None:
            self.unanswered_skips -= 1


def finish_workers_tasks(iterator: Any) -> None:
    """Persistent workers finish a pass's open tasks too, which moves their generators on."""
    feed = feed_of(iterator)
    with contextlib.suppress(StopIteration):
        while True:
            # In a resumed pass, each empty task holds the place of one that the saved pass had
            # open. Torch sends that task when the empty one is answered.
            feed.is_stopped = not feed.unanswered_skips
            feed.take(next_from_workers(iterator))
    feed.take(None)


class WorkerReader(Reader):
    _by_torch = True
    feed: _WorkerFeed

    def __init__(
        self, loader: Any, order: Order, start: Start, mode: Mode, gathering: Gathering
    ) -> None:
        self._mode, self._gathering = mode, gathering
        super().__init__(loader, order, start)

    def _new_iterator(self, settings: Any) -> Any:
        if self._mode.refusal is None and self._mode.why_processes is None:
            with contextlib.suppress(NoSnapshot):
                return ThreadWorkers(settings, FrozenGathering(self._gathering))
        return super()._new_iterator(settings)

    def _new_feed(self, loader: Any, order: Order, start: Start) -> Feed:
        self._may_resume_itself = "may_resume_itself" in start.mark
        seeding = super()._new_feed(loader, order, start).seeding
        marks, turn = start.mark.get("workers", ()), start.mark.get("turn", 0)
        if (kept := kept_iterator(loader, True)) is not None:
            finish_workers_tasks(kept)
            marks = feed_of(kept).marks
        if len(marks) != loader.num_workers:
            marks, turn = [{}] * loader.num_workers, 0
        if not start.is_same_pass:
            marks, turn = [mark | {"is_over": True} for mark in marks], 0
        return _WorkerFeed(order, seeding, marks, turn if loader.in_order else 0)

    def _adjust(self, loader: Any, settings: Any) -> None:
        indices = next(iter(index_sampler_of(loader))) if is_stream(loader) else None
        is_native = self._mode.refusal is None
        settings.worker_init_fn = WorkerStart(
            loader.worker_init_fn, self.feed.marks, indices, self._may_resume_itself, is_native
        )

    def read(self, progress: Progress, out: list[Any]) -> None:
        # As in torch, once a newer pass has reset the persistent workers, this one reads that
        # pass's batches.
        self.feed = feed = feed_of(self.iterator)
        if feed.latest is not None and not feed.latest.has_batch:
            feed.take(None)
        while (report := feed.latest) is None or not report.has_batch:
            feed.take(with_profiler_mark(self.iterator, next_from_workers, self.iterator))
        taken = dataclasses.replace(report, has_batch=False, batch=None, error=None)
        fetched, error = progress.fetched + 1, report.error
        batches = () if error else (report.batch,)
        progress.fetched, progress.failed, out[:], feed.latest = (
            fetched,
            1 - len(batches),
            batches,
            taken,
        )
        if error is not None:
            error.reraise()

    def received(self, progress: Progress) -> int | None:
        latest = self.feed.latest
        is_received = latest and not latest.has_batch and progress.handed == progress.fetched
        return latest.number if latest and is_received else None

    def mark(self, progress: Progress) -> Mark:
        feed = self.feed
        marks, turn = feed.with_report(None if self.received(progress) is None else feed.latest)
        return super().mark(progress) | {"workers": marks, "turn": turn}
