"""The position of a loader or sampler: how far each pass has come, and where the next starts.

A pass is one loop over a loader or sampler. A peek is a pass that takes one batch. A part is a
longer pass that is left early, as by `islice`.
"""

from __future__ import annotations

import collections
import threading
from typing import Any, NamedTuple

from torchshim._native import _bridge

# How many peeks in a row leave the epoch unchanged.
_FREE_PEEKS = 2
_FREE_PEEKS_AMONG_RANKS = 8
# After this many parts of varying lengths, the loop is assumed to take a part of every epoch.
_UNEVEN_PARTS = 3


class Place(NamedTuple):
    epoch: int
    position: int  # rows of the epoch that all ranks together have had


class Resume(NamedTuple):
    """Where a pass starts, if it is a pass of this epoch."""

    epoch: int = 0
    position: int = 0
    is_loaded: bool = False

    def follows(self, epoch: int) -> bool:
        """Whether this is a loaded state from after the last batch of `epoch`."""
        return self.is_loaded and (epoch + 1, 0) == (self.epoch, self.position)


class _Batches(list[Any]):
    # Python checks for Ctrl-C after each call, but not after reading an attribute. As a property,
    # `pop` cannot be interrupted between removing a batch and returning it.
    popped = property(list.pop)


class _Planned(list[Any]):
    """Holds a C++ gather job, then the offsets of its batches. Each is gathered when taken."""

    gathered = property(_bridge.gather_planned)


class Progress:
    """How far one pass has come. It outlives the iterator, without holding its loader.

    Fields that must change together are set in one assignment, which Ctrl-C cannot interrupt.
    """

    def __init__(self) -> None:
        self.fetched = 0  # batches taken from the source, those that failed included
        self.failed = 0  # 1 while the latest of them has failed and the loop has not gone on
        self.untransformed = _Batches()  # in reverse order
        self.ready = _Batches()  # in reverse order
        self.planned = _Planned()
        self.lock = threading.RLock()
        self.finished = False  # the user's loop has ended
        self.iterating = True  # the iterator still exists
        self.cut_short = False
        self.span: Span | None = None  # only with a torchshim sampler, once a batch was asked for
        # Pairs of (batches handed out, state) from before the latest reads, for frameworks that
        # read ahead of the training step.
        self.history = collections.deque[tuple[int, Any]](maxlen=3)

    @property
    def handed(self) -> int:
        """The number of batches handed to the user. A failed one counts once the loop goes on."""
        waiting = len(self.untransformed) + len(self.ready) + max(len(self.planned) - 1, 0)
        return self.fetched - self.failed - waiting

    @property
    def is_open(self) -> bool:
        return self.iterating and not self.finished

    @property
    def is_complete(self) -> bool:
        return self.finished or (self.span is not None and self.handed >= self.span.batches)

    def cut(self) -> None:
        """Ends the pass, and drops the batches that were waiting."""
        fetched = self.handed + self.failed
        self.fetched, self.untransformed[:], self.ready[:], self.cut_short = fetched, (), (), True


class Span(NamedTuple):
    """The part of an epoch of one of our samplers that a pass covers."""

    start: Place
    size: int  # rows in the epoch
    replicas: int
    batch_size: int
    batches: int  # of this rank
    longest: int  # batches of the rank that has the most
    moves_on: bool = False  # completing the pass begins the next epoch
    is_shuffled: bool = False

    def place_after(self, rows: int, is_over: bool) -> Place:
        """The position in the epoch once every rank has received that many rows."""
        position = self.start.position + rows * self.replicas
        if is_over or (rows and position >= self.size):
            return Place(self.start.epoch + 1, 0)
        return Place(self.start.epoch, position)


class EpochShift:
    """Offsets `set_epoch` so that a loop that restarts at 0 does not repeat the saved epochs."""

    def __init__(self) -> None:
        self._named = self._epoch = 0

    def epoch_for(self, named: int, first_unfinished: int | None) -> int:
        """The epoch that `set_epoch(named)` stands for.

        `first_unfinished` is the epoch at which a state resumes, if one was just loaded.
        """
        if first_unfinished is not None:
            return max(named, first_unfinished)
        counts_on = named - self._named in (0, 1)
        has_caught_up = not counts_on and named - self._epoch in (0, 1)
        return named if has_caught_up else named + self._epoch - self._named

    def note(self, named: int, epoch: int) -> None:
        self._named, self._epoch = named, epoch


class Cursor:
    """Tracks the passes of a loader or sampler. Several may be open, as when a loop peeks."""

    def __init__(self) -> None:
        self.load(Resume())

    def load(self, resume: Resume, part_length: int = 0, epoch: int | None = None) -> None:
        self.newest: Progress | None = None
        # Older passes that are still open. Each comes with its batch count when the newest began,
        # and with whether it was being read then, as opposed to being an abandoned iterator.
        self._earlier: list[tuple[Progress, int, bool]] = []
        self._epoch, self._resume = resume.epoch if epoch is None else epoch, resume
        self.named: int | None = None  # the argument of a `set_epoch` that no pass has used yet
        self.shift = EpochShift()
        self._is_unnamed_since_load = resume.is_loaded
        self._after_finished = 0  # the epoch after the latest that a pass has completed
        self.part_length = part_length  # batches of the pass before, if that was left early
        self._parts = 0  # passes that were left early since the latest complete one
        self._peeks = 0  # passes in a row that were left after one batch

    def add(self, progress: Progress) -> None:
        if (left := self.newest) is not None:
            self._after_finished = self._first_unfinished()
            epoch, self._resume = self._after_newest()
            self._epoch = epoch + self._was_a_part_of_its_epoch(left)
            if left.is_complete or any(each.is_complete for each, *_ in self._earlier):
                self.part_length = self._peeks = self._parts = 0
            elif left.handed > 1:
                # A pass much shorter than the loop's usual part is only a look at the data.
                if left.span is None or left.handed * 2 > self.part_length:
                    self.part_length, self._parts = left.handed, self._parts + 1
                self._peeks = 0
            else:
                self._peeks += left.handed
        earlier = [(each, handed) for each, handed, _ in self._earlier]
        earlier += [] if left is None else [(left, 1)]
        self._earlier = [(p, p.handed, p.handed > before) for p, before in earlier if p.is_open]
        self.newest = progress

    def _was_a_part_of_its_epoch(self, left: Progress) -> bool:
        """Whether a pass was left early by a loop such as one over `islice`, which needs new rows.

        A rank that only looks at its data must instead stay on the other ranks' epoch. So with
        several ranks, a pass counts as a look until the loop has repeated it.
        """
        span = left.span
        if span is None or not (span.moves_on and span.is_shuffled):
            return False
        if left.is_complete or left.failed or not left.handed:
            return False
        if left.handed == 1:
            return self._peeks >= (_FREE_PEEKS if span.replicas == 1 else _FREE_PEEKS_AMONG_RANKS)
        is_repeated = left.handed == self.part_length
        is_like_the_others = self._parts >= _UNEVEN_PARTS and left.handed * 2 > self.part_length
        return span.replicas == 1 or is_repeated or is_like_the_others

    def current(self) -> Progress | None:
        """The pass that `state_dict` describes: an older one that is in use, or else the newest."""
        for progress, handed, was_at_work in reversed(self._earlier):
            is_resting = was_at_work and not (self.newest is not None and self.newest.is_open)
            if progress.is_open and (progress.handed > handed or is_resting):
                return progress
        return self.newest

    def was_left_as_usual(self, progress: Progress) -> bool:
        """Whether the loop left this pass at the same batch as the one before, and so ended it."""
        return not progress.iterating and progress.handed == self.part_length > 0

    def _after_newest(self) -> tuple[int, Resume]:
        newest = self.newest
        if newest is None or newest.span is None or not newest.is_complete:
            return self._epoch, self._resume
        return self._epoch + newest.span.moves_on, Resume()

    def _first_unfinished(self) -> int:
        newest = self.newest
        if newest is not None and newest.span is not None and newest.is_complete:
            return self._epoch + 1
        return max(self._epoch, self._after_finished)

    def upcoming(self) -> tuple[int, Resume]:
        """The epoch of the next pass, and the place that it may resume at."""
        epoch, resume = self._after_newest()
        if self.named is not None:
            # A loop that saved its own epoch counter may name the finished epoch again.
            is_first = self._is_unnamed_since_load and not resume.follows(self.named)
            epoch = self.shift.epoch_for(self.named, self._first_unfinished() if is_first else None)
        return epoch, resume

    def next_start(self, size: int) -> Place:
        epoch, resume = self.upcoming()
        if epoch == resume.epoch:
            return Place(epoch, resume.position)
        return Place(epoch, size if resume.follows(epoch) else 0)

    def settle(self, progress: Progress, span: Span) -> None:
        """Decides a pass's rows. Until then `set_epoch` can change them, as with torch's loader."""
        if self.named is not None:
            self.shift.note(self.named, span.start.epoch)
            self._is_unnamed_since_load = False
        # The place is kept until the pass is complete, so that a peek does not use it up.
        epoch, resume = span.start.epoch, Resume(*span.start)
        progress.span, self._epoch, self._resume, self.named = span, epoch, resume, None

    def place(self, size: int, handed: int | None = None) -> Place:
        """The position after the batches handed out so far, or after the first `handed` of them."""
        progress = self.current()
        if progress is None or (span := progress.span) is None:
            return self.next_start(size)
        if handed is None or handed >= progress.handed:
            handed = progress.handed
            is_renamed = self.named is not None and self.upcoming()[0] != span.start.epoch
            # With uneven shards, another rank may have one more batch than this one.
            is_over = progress.finished or handed >= span.longest
            if self.named is not None and (is_over or (is_renamed and not progress.iterating)):
                return self.next_start(size)
            is_over |= span.moves_on and span.is_shuffled and self.was_left_as_usual(progress)
        else:
            is_over = False
        return span.place_after(handed * span.batch_size, is_over)
