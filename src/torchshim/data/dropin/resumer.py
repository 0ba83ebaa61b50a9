"""Where a `DataLoader` stands, and how its next pass begins once a state is loaded."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torchshim.data.cursor import Cursor, Progress, Resume
from torchshim.data.dropin.epochs import Epochs
from torchshim.data.dropin.inspection import Inspection
from torchshim.data.dropin.opener import Opener
from torchshim.data.dropin.order import ElasticOrder, Order
from torchshim.data.dropin.readers import Reader
from torchshim.data.dropin.resume_state import ResumeState
from torchshim.data.dropin.sampler_attributes import KEPT_ITERATOR, SamplerAttributes
from torchshim.data.dropin.state_format import from_state, to_state
from torchshim.data.generators import GLOBAL_NAMES
from torchshim.data.randomness import Randomness
from torchshim.data.splits import Splits
from torchshim.data.variables import Snapshot, only


def _has_had_all(sampler: Any, batches: int) -> bool:
    with contextlib.suppress(TypeError):  # a sampler need not have a length
        return batches >= len(sampler)
    return False


def _gone_back(latest: ResumeState, progress: Progress, batches: int, in_step: bool) -> ResumeState:
    if batches not in dict(progress.history) or (progress.finished and batches == progress.handed):
        return latest
    first, *rest = (each for count, each in progress.history if count >= batches)
    rest += [] if in_step or batches == progress.handed else [latest]
    later = [only(each.randomness["now"], *GLOBAL_NAMES) for each in rest]
    saved: ResumeState = dataclasses.replace(first, randomness=first.randomness | {"later": later})
    return saved


def _require_same_workers(saved: ResumeState, loader: Inspection) -> None:
    is_known = saved.is_under_way and saved.reader.keys() & {"stream", "workers"}
    workers = len(saved.reader.get("workers", ()))
    if loader.is_stream and is_known and workers != loader.workers:
        raise ValueError(
            f"the state is for num_workers={workers}, but this loader has {loader.workers}, and "
            f"each worker reads its own part of an IterableDataset"
        )


def _require_no_kept_iterator(saved: ResumeState) -> None:
    for name, text in (item for changed in saved.attributes or () for item in changed.items()):
        if text == KEPT_ITERATOR:
            raise ValueError(
                f"the sampler carries the iterator `{name}` from pass to pass, and no state can "
                f"hold its position, so resuming would repeat rows. Give the sampler state_dict() "
                f"and load_state_dict(), or make the iterator in its __iter__"
            )


class Resumer:
    empty_passes = 0  # resumed passes of any loader that had no batch left

    def __init__(self, inspection: Inspection) -> None:
        self.cursor, self.epochs = Cursor(), Epochs()
        self.randomness = Randomness(inspection.variables)
        self._splits, self._are_splits_current = Splits(inspection.split_roots), True
        self._readers = weakref.WeakKeyDictionary[Progress, Reader]()
        self.loaded: ResumeState | None = None
        self.loads = 0
        self._resumed: tuple[Progress, ResumeState] | None = None
        self.later: list[Snapshot] = []  # to restore before the next reads, in reverse order
        self.keeps_history = False
        # The global generators at the latest read, kept instead of a history if reading draws
        # nothing.
        self.before_step: Snapshot = {}
        self.peek_length: int | None = 1  # batches that a peek reads; None if the loop cannot peek
        self.order_is_shared = False  # a framework gives all ranks' samplers the same generators
        self._attributes: list[SamplerAttributes] = []
        self._empty_passes_before = 0
        self.follow(inspection)

    def follow(self, inspection: Inspection) -> None:
        inspection.variables.unplaced = self.randomness.variables.unplaced
        self.inspection, self.randomness.variables = inspection, inspection.variables
        known = {id(each.sampler): each for each in self._attributes}
        self._attributes = [
            known.get(id(sampler)) or SamplerAttributes(sampler, inspection.dataset)
            for sampler in ([] if inspection.is_stream else inspection.stateless_samplers)
        ]
        inspection.sampler_attributes = self._attributes
        self.epochs.holders = inspection.variables.epoch_holders.values()

    def _reader_of(self, progress: Progress | None) -> Reader | None:
        return None if progress is None else self._readers.get(progress)

    def capture(self, progress: Progress | None) -> ResumeState:
        seen, reader = self.inspection, self._reader_of(progress)
        if reader is None and self.loaded is not None:
            return self._still_unread(self.loaded)
        saved = ResumeState(self.randomness.saved(seen.rank), part_length=self.cursor.part_length)
        if not self._are_splits_current:
            self._splits.refresh(seen.split_roots)
            self._are_splits_current = True
        saved.splits, saved.next_epoch = self._splits.saved(), self.epochs.current
        if self.order_is_shared:
            saved.randomness["synchronized"] = seen.samplers_generators
        if seen.our_sampler is not None:
            saved.place = seen.our_sampler._next_start()
        if progress is not None and reader is not None:
            with progress.lock:
                self._add_pass(saved, progress, reader)
        if not saved.is_under_way:
            saved.attributes = [
                each.changed() | ({} if reader is None else each.kept_iterators())
                for each in self._attributes
            ]
        return saved

    def _still_unread(self, loaded: ResumeState) -> ResumeState:
        """The loaded state, with what the loop has done since it opened a pass and left it."""
        opened = self.cursor.newest
        if opened is None or opened.iterating or not self._had_no_batch_to_take(loaded):
            return loaded
        randomness = loaded.randomness
        if randomness["rank"] == self.inspection.rank:
            randomness = randomness | {"now": randomness["now"] | self.randomness.global_states()}
        return dataclasses.replace(loaded, randomness=randomness, is_left=loaded.is_under_way)

    def _add_pass(self, saved: ResumeState, progress: Progress, reader: Reader) -> None:
        order, received = reader.feed.order, reader.received(progress)
        saved.reader, saved.epoch = reader.mark(progress), order.epoch
        if saved.next_epoch == (order.epoch if progress.finished else order.epoch_as_left):
            saved.next_epoch = None
        if not progress.finished:
            saved.order, saved.batches = order.mark(received), progress.handed
            # A loop over zip() drops its pass after the last batch, without asking for another. If
            # there is an epoch, the one that the resumed loop sets decides whether the pass is
            # over.
            is_dropped = not progress.iterating and order.epoch is None
            saved.is_left = is_dropped and _has_had_all(order.sampler, progress.handed)
            saved.is_left |= self.cursor.was_left_as_usual(progress)
        elif not (saved.reader["is_kept"] or "stream" in saved.reader):
            saved.reader = {}
        if saved.is_under_way:
            saved.randomness["quiet"] = False  # the loop may draw before its next pass
        if isinstance(order, ElasticOrder) and order.span is not None:
            if progress.is_open or not order.is_renamed():
                saved.place = order.place(received, progress.finished)
            tasks = order.tasks(received) if saved.reader.get("is_kept") else []
            saved.reader |= {"tasks": tasks, "epoch": order.span.start.epoch}

    def state_dict(self, batches: int | None = None, in_step: bool = False) -> dict[str, Any]:
        """The state now or, for a framework that reads ahead, after the first `batches` batches.

        `in_step` means that the save interrupted a training step, which the resumed run repeats.
        """
        progress = self.cursor.current()
        saved = self.capture(progress)
        if progress is not None and not progress.history and batches == progress.handed - 1:
            saved = self._before_latest_batch(progress, in_step)
        elif progress is not None and batches is not None:
            saved = _gone_back(saved, progress, batches, in_step)
        if not saved.is_under_way and saved is not self.loaded:
            self.randomness.note_pause()
        return to_state(saved, self.inspection)

    def _before_latest_batch(self, progress: Progress, in_step: bool) -> ResumeState:
        """The state from before the latest batch, which stays pending until the next is read."""
        with progress.lock:
            failed, progress.failed = progress.failed, 1
            try:
                saved = self.capture(progress)
            finally:
                progress.failed = failed
        if in_step:
            saved.randomness["now"] |= self.before_step
        return saved

    def load_state_dict(
        self, state: Mapping[str, Any], stream_may_resume_itself: bool = False
    ) -> None:
        saved = from_state(state, self.inspection)
        saved.reader |= {"may_resume_itself": True} if stream_may_resume_itself else {}
        self.load(saved)

    def load(self, saved: ResumeState) -> None:
        seen, randomness = self.inspection, saved.randomness
        if randomness["rank"] == seen.rank or seen.samplers_rank is not None:
            self._splits.require_same(saved.splits, seen.split_roots)
        _require_same_workers(saved, seen)
        _require_no_kept_iterator(saved)
        seen.variables.require_restorable(randomness["now"])
        # A sampler's state from inside a pass includes what was read ahead, so it is not restored
        # here. The replay restores it.
        is_drawn = saved.is_under_way and saved.order is not None and saved.order["drawn"]
        skipped = only(randomness["now"], "state sampler") if is_drawn else {}
        now = {name: value for name, value in randomness["now"].items() if name not in skipped}
        self.randomness.load(randomness | {"now": now}, seen.rank)
        self.cursor.load(Resume(), saved.part_length)
        if seen.our_sampler is not None and saved.place is not None:
            seen.our_sampler._load(Resume(*saved.place, is_loaded=True))
        self.loaded, self._resumed, self.loads = saved, None, self.loads + 1
        self._readers.clear()
        self._load_epochs(saved)
        self.epochs.claim()

    def _load_epochs(self, saved: ResumeState) -> None:
        if saved.next_epoch is not None or saved.epoch is None:
            self.epochs.load(saved.next_epoch, None)
        elif saved.is_under_way:
            self.epochs.load(saved.epoch, None)
        else:
            self.epochs.load(saved.epoch + 1, saved.epoch)

    def leave_loaded_pass(self) -> None:
        if self.loaded is not None and self.loaded.is_under_way:
            self.loaded = dataclasses.replace(self.loaded, is_left=True)
            self._load_epochs(self.loaded)

    def _is_same_pass(self, saved: ResumeState) -> bool:
        if (ours := self.inspection.our_sampler) is not None:
            start = ours._next_start()
            is_begun = saved.is_under_way and start.epoch == saved.reader.get("epoch", start.epoch)
            return is_begun or start.position > 0
        if not saved.is_under_way or saved.epoch is None:
            return saved.is_under_way
        epoch = self.epochs.meant()
        return (epoch if epoch is not None else saved.next_epoch) in (None, saved.epoch)

    def _is_past(self, order: Order) -> bool:
        """Whether the loop has named another epoch than this pass's."""
        if isinstance(order, ElasticOrder):
            return order.is_past()
        return self.epochs.meant() not in (None, order.epoch)

    def _only_peeked_at(self) -> ResumeState | None:
        """Returns the loaded state again if the pass that used it was only a peek."""
        if self._resumed is None or self.peek_length is None:
            return None
        (progress, saved), self._resumed = self._resumed, None
        order = self._readers[progress].feed.order
        had = saved.batches if saved.is_under_way and saved.place is None else 0
        is_used = (
            progress.finished
            or _has_had_all(order.sampler, progress.handed)
            or progress.handed > had + self.peek_length
        )
        if is_used or progress.handed == self.cursor.part_length > 0 or self._is_past(order):
            return None
        if not (saved.is_under_way or saved.randomness["quiet"] or (saved.place or (0, 0))[1]):
            return None
        if (ours := self.inspection.our_sampler) is not None:
            ours._cursor.newest = None  # workers may have read it to its end
        return saved

    def _had_no_batch_to_take(self, saved: ResumeState) -> bool:
        """Whether the loop has opened the saved pass and left it unread, since it was at its end.

        In `zip(a, b)`, the end of `a` is the end of `b` too.
        """
        is_at_the_usual_end = saved.batches == saved.part_length > 0
        has_other_ended = Resumer.empty_passes > self._empty_passes_before
        is_at_the_end = _has_had_all(self.inspection.index_sampler, saved.batches)
        return is_at_the_usual_end or has_other_ended or is_at_the_end

    def note_end(self, progress: Progress) -> None:
        if self._resumed is not None and self._resumed[0] is progress:
            Resumer.empty_passes += progress.handed in (0, self._resumed[1].batches)

    def begin(self, opener: Opener, progress: Progress) -> Reader | Callable[[], Reader]:
        """Opens a pass, or returns a function that opens it when the first batch is asked for.

        A loaded state may need that delay, because `set_epoch` may come after `iter()`.
        """
        self._are_splits_current = False  # checking the splits is slow, so it waits for a save
        peeked = None if self.loaded else self._only_peeked_at()
        loaded, previous = self.loaded, self.cursor.newest
        if loaded and previous and self._had_no_batch_to_take(loaded):
            self.leave_loaded_pass()
        self._empty_passes_before = Resumer.empty_passes
        self.cursor.add(progress)
        if (saved := self.loaded or peeked) is None:
            self.randomness.note_new_pass()
            self._readers[progress] = reader = opener.open(self._reader_of(previous))
            return reader
        if peeked:
            self.loaded, self.cursor.part_length = saved, saved.part_length
            self._load_epochs(saved)
        is_same = self._is_same_pass(saved)
        restored = self.randomness.resume(
            saved.randomness, self.inspection.rank, is_same, bool(peeked)
        )
        resume = functools.partial(self._resume, opener, progress, restored, bool(peeked))
        may_be_named = self.epochs.current is not None and self.epochs.named() is None
        return resume if is_same or may_be_named else resume()

    def _resume(
        self, opener: Opener, progress: Progress, restored: set[str], is_last_try: bool
    ) -> Reader:
        if (saved := self.loaded) is None:  # another pass has used it since
            self._readers[progress] = reader = opener.open(None)
            return reader
        if self._is_same_pass(saved):
            self.epochs.settle()
            reader = opener.reopen(saved, restored, progress)
            later = (only(each, *restored) for each in reversed(saved.randomness["later"]))
            self.later = [*later, {}]
        else:
            reader = opener.open_after(saved, restored)
        self.epochs.note_pass()
        self._readers[progress], self.loaded = reader, None
        self._resumed = None if is_last_try else (progress, saved)
        return reader
