"""How a pass reads batches in the loop's process: in C++, in Python or from a stream."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

from torchshim.data.cursor import Progress
from torchshim.data.dataset_snapshot import NoSnapshot
from torchshim.data.dropin.known_order import KnownOrder
from torchshim.data.dropin.order import Mark, Order
from torchshim.data.dropin.streams import Stream
from torchshim.data.dropin.torch_iterators import (
    NoWorkers,
    Settings,
    captured_error,
    feed_of,
    index_sampler_of,
    kept_iterator,
    open_iterator,
    torchs_iterator,
    with_profiler_mark,
)
from torchshim.data.gathering import FrozenGathering, Gathering
from torchshim.data.indices import unpacked_rows
from torchshim.data.torch_internals import pinned
from torchshim.data.variables import Variables, variables_of_dataset

_MAX_PLANNED_BATCHES = 1024


class Start(NamedTuple):
    """The information that a new reader needs from a saved pass."""

    mark: Mark  # of that pass's reader, or empty
    is_same_pass: bool = False
    may_have_ended: bool = False  # the saved loop may have come to its end after the save
    previous_stream: Mark | None = None  # of the pass before, in this run


class Feed:
    """The sampler that torch's iterator is given in place of the loader's. It reads an `Order`."""

    def __init__(self, order: Order, seeding: bytes | None) -> None:
        self.order, self.seeding = order, seeding
        self._resent = collections.deque(order.waiting if order.is_open_for_good else ())
        self.is_stopped = False

    def __iter__(self) -> Feed:
        self.order.open()
        return self

    def __len__(self) -> int:
        return len(self.order.sampler)

    def _next_number(self) -> int:
        if self._resent:
            return self._resent.popleft()
        if self.is_stopped or not self.order.draw():
            raise StopIteration
        return self.order.drawn - 1

    def __next__(self) -> Any:
        return self.order.waiting[self._next_number()][0]


class Reader:
    """`read` puts the next batch in `out` and counts it, or raises. Ctrl-C loses no batch."""

    _by_torch = False

    def __init__(self, loader: Any, order: Order, start: Start) -> None:
        self.feed = self._new_feed(loader, order, start)
        kept = kept_iterator(loader, self._by_torch)
        settings = Settings(loader, self.feed, self.feed.seeding)
        self._adjust(loader, settings)
        self.iterator = open_iterator(loader, settings, kept, self._new_iterator)
        self.feed.seeding = settings.seeding if kept is None else self._kept_seeding
        self._is_kept = loader.persistent_workers

    def _new_feed(self, loader: Any, order: Order, start: Start) -> Feed:
        kept = kept_iterator(loader, self._by_torch)
        self._kept_seeding = None if kept is None else feed_of(kept).seeding
        return Feed(order, start.mark.get("seeding"))

    def _new_iterator(self, settings: Any) -> Any:
        return torchs_iterator(settings) if self._by_torch else NoWorkers(settings)

    def _adjust(self, loader: Any, settings: Any) -> None:
        pass

    def read(self, progress: Progress, out: list[Any]) -> None:
        raise NotImplementedError

    def read_and_plan(self, progress: Progress, out: list[Any]) -> None:
        self.read(progress, out)

    def received(self, progress: Progress) -> int | None:
        """The number of the batch that was read last, if the user has had it."""
        return progress.fetched - 1 if progress.handed == progress.fetched else None

    def mark(self, progress: Progress) -> Mark:
        return {"seeding": self.feed.seeding, "is_kept": self._is_kept}

    def close(self) -> None:
        """Releases the workers and the dataset's iterator. `mark` still works afterwards."""
        self.iterator = None


class IndexReader(Reader):
    """Reads each batch of a map-style dataset when it is asked for, in the loop's process."""

    def __init__(
        self,
        loader: Any,
        order: Order,
        start: Start,
        gathering: Gathering | None,
        variables: Variables,
    ) -> None:
        super().__init__(loader, order, start)
        self._plan: tuple[int, int] | None = None  # the first planned batch, and the batch size
        self._order, self._variables, self._workers = order, variables, loader.num_workers
        self._gathering: Gathering | FrozenGathering | None = gathering
        self._fetcher, self._pins = self.iterator.open_fetcher(), self.iterator.pins
        # Torch draws this many batches ahead for its workers, which moves the generators on.
        self._lead = loader.num_workers * (loader.prefetch_factor or 0)
        while len(order.waiting) < self._lead and order.draw():
            pass
        if gathering is not None and self._workers:
            self._gathering = self._as_workers_have_it(gathering)

    def _as_workers_have_it(self, gathering: Gathering) -> Gathering | FrozenGathering:
        try:
            frozen: FrozenGathering = self.iterator.gathering or FrozenGathering(gathering)
        except NoSnapshot:
            return gathering  # a loaded state has changed the dataset since the pass began
        for rows, _ in self._order.waiting.values():
            frozen.prepare_for(rows)
        self.iterator.gathering = frozen
        return frozen

    def _fetch_as_a_worker(self, indices: Any, number: int) -> Any:
        try:
            if isinstance(self._gathering, FrozenGathering):
                self._gathering.require_unchanged()
            return self._fetch_in_python(indices)
        except Exception:
            error = captured_error(number % self._workers)
        error.reraise()

    def _fetch_in_python(self, indices: Any) -> Any:
        indices = unpacked_rows(indices) if self._gathering else indices
        self._variables.make_missing_generators(lambda: self._fetcher.fetch(indices))
        batch = self._fetcher.fetch(indices)
        return pinned(batch) if self._pins else batch

    def read_and_plan(self, progress: Progress, out: list[Any]) -> None:
        """Reads a batch, and plans the next ones, which C++ then gathers as each is asked for."""
        self.read(progress, out)
        order, number = self._order, progress.fetched
        if self._gathering is None or not isinstance(order, KnownOrder):
            return
        if (whole := order.whole_batches(number)) is None:
            return
        rows, size, count = whole[0], whole[1], min(whole[2], _MAX_PLANNED_BATCHES)
        if (job := self._gathering.job_for(rows, size, order.sampler, self._pins)) is not None:
            planned = [job, *range(8 * size * (count - 1), -1, -8 * size)]
            self._plan, progress.planned[:], progress.fetched = (
                (number, size),
                planned,
                number + count,
            )

    def _end_plan(self, progress: Progress) -> None:
        """Cancels the planned batches that were not taken, and advances the order past the rest."""
        if self._plan is not None and isinstance(order := self._order, KnownOrder):
            progress.planned[0] = None  # so that no other thread takes one meanwhile
            (first, size), fetched = self._plan, progress.fetched - len(progress.planned) + 1
            advanced = vars(order) | order.advanced_by(fetched - first, size)
            order.__dict__, progress.fetched, progress.planned[:], self._plan = (
                advanced,
                fetched,
                (),
                None,
            )

    def received(self, progress: Progress) -> int | None:
        self._end_plan(progress)
        return super().received(progress)

    def read(self, progress: Progress, out: list[Any]) -> None:
        if self._plan is not None:
            self._end_plan(progress)
        number, order, batch = progress.fetched, self._order, None
        order.waiting.pop(number - 1, None)
        while order.drawn <= number + self._lead and order.draw():
            pass
        if (waiting := order.waiting.get(number)) is None:
            raise StopIteration
        try:
            if self._gathering is not None and isinstance(waiting[0], bytes):
                batch = self._gathering.gather(waiting[0], self._pins)
            if batch is None and self._workers:
                batch = self._fetch_as_a_worker(waiting[0], number)
            elif batch is None:
                batch = with_profiler_mark(self.iterator, self._fetch_in_python, waiting[0])
        except Exception:
            progress.fetched, progress.failed = number + 1, 1
            raise
        progress.fetched, progress.failed, out[:] = number + 1, 0, (batch,)

    def close(self) -> None:
        self.iterator = self._gathering = None  # these may hold a copy of the dataset


class StreamReader(Reader):
    """Reads an `IterableDataset` in the loop's process."""

    def __init__(self, loader: Any, order: Order, start: Start) -> None:
        super().__init__(loader, order, start)
        self._variables = variables_of_dataset(loader.dataset, vars(loader)["collate_fn"], True)
        indices = next(iter(index_sampler_of(loader)))
        self._stream: Any = Stream(
            loader.dataset, self._variables, self.iterator.open_fetcher, indices
        )
        saved = start.mark.get("stream")
        if saved and start.is_same_pass:
            self._stream.resume(saved, "may_resume_itself" in start.mark)
        else:
            if saved:
                variables = self._variables
                with Variables(variables.generators).undoing_draws():
                    epochs = Variables(epoch_holders=order.variables.epoch_holders)
                    named = epochs.snapshot()
                    epochs.restore(start.mark["epochs"])
                    self._stream.finish(saved, start.may_have_ended)
                    epochs.restore(named)
            self._stream.open(saved or start.previous_stream)
        self._marks = self._stream.mark, self._stream.mark  # before the latest batch, and after

    def read(self, progress: Progress, out: list[Any]) -> None:
        number, order, before = progress.fetched, self.feed.order, self._stream.mark
        if not order.drawn:
            order.draw()  # the first draw decides the pass's epoch
        try:
            batch = with_profiler_mark(self.iterator, self._stream.fetch)
        except Exception as error:
            self._marks = before, self._stream.mark
            if not isinstance(error, StopIteration):
                progress.fetched, progress.failed = number + 1, 1
            raise
        finally:
            order.note_epoch()
        batch, marks = pinned(batch) if self.iterator.pins else batch, (before, self._stream.mark)
        self._marks, progress.fetched, progress.failed, out[:] = marks, number + 1, 0, (batch,)

    @property
    def latest_mark(self) -> Mark:
        return self._marks[1]

    def mark(self, progress: Progress) -> Mark:
        epochs = self.feed.order.epochs_at_opening
        stream = self._marks[self.received(progress) is not None]
        return super().mark(progress) | {"stream": stream, "epochs": epochs}

    def close(self) -> None:
        self.iterator = self._stream = None


class SubclassReader(Reader):
    """Reads from a subclass's own iterator, whose batches can only be counted."""

    _by_torch = True

    def read(self, progress: Progress, out: list[Any]) -> None:
        number = progress.fetched
        self.feed.order.waiting.pop(number - 1, None)
        try:
            batch = next(self.iterator)
        except Exception as error:
            if not isinstance(error, StopIteration):
                progress.fetched, progress.failed = number + 1, 1
            raise
        progress.fetched, progress.failed, out[:] = number + 1, 0, (batch,)
