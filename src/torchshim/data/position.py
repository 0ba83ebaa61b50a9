"""Where a loader stands: its next pass, and the state that it saves."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torchshim._frames import user_stacklevel
from torchshim.data.options import DataLoaderOptions
from torchshim.data.passes import Plan, Progress
from torchshim.data.places import Place, Resume, resume_from, state_at
from torchshim.data.ranks import GivenRanks
from torchshim.data.samplers import ElasticSampler, Sampler

Launch = Callable[[Place], tuple[int, int]]
"""Starts the native pass, and returns its number and how many batches it has."""


class Position:
    """The sampler holds the epoch. This adds how far into it the loader is."""

    def __init__(
        self, sampler: Sampler, options: DataLoaderOptions, given_ranks: GivenRanks | None
    ) -> None:
        self.sampler = sampler
        self.options = options
        self.given_ranks = given_ranks
        self.lock = threading.RLock()
        self.begun_by: int | None = None
        self.resume = Resume()
        self._progress: Progress | None = None
        self._batches_repeated = 0

    def follow_process_group(self) -> None:
        """A launcher or trainer may start the group only after the loader was made."""
        ranks = self.given_ranks and self.given_ranks.in_process_group()
        if ranks and isinstance(self.sampler, ElasticSampler):
            self.sampler._set_ranks(*ranks)

    def next_start(self) -> Place:
        return self.resume.start(self.sampler.epoch, self.sampler.size)

    def end_pass(self) -> None:
        if self._progress is not None:
            self._progress.end()

    def _plan(self, launch: Launch) -> Plan:
        start = self.next_start()
        return Plan(*start, self.sampler._ranks, *launch(start))

    def begin(self, launch: Launch, wrapper_id: int) -> Progress:
        with self.lock:
            self.follow_process_group()
            if loaded := self.sampler._take_loaded_place():
                self.resume = loaded
            plan = self._plan(launch)
            self.end_pass()
            self._warn_of_repeats()
            self.begun_by = wrapper_id
            self._progress = Progress(plan, self.sampler._epoch_changes())
            self.sampler._report_place_of(self.place)
            return self._progress

    def settle(self, progress: Progress, launch: Launch) -> None:
        """Until its first batch is asked for, a pass follows `set_epoch`, as torch's does."""
        with self.lock:
            if progress is self._progress and not (progress.settled or progress.cut_short):
                self.follow_process_group()
                changes, plan = self.sampler._epoch_changes(), progress.plan
                if (*self.next_start(), self.sampler._ranks) != plan[:3]:
                    progress.plan = plan = self._plan(launch)
                progress.epoch_changes = changes
                # Kept until the pass is through, so that a rank that only peeks stays in step.
                self.resume = Resume(plan.epoch, plan.start)
            progress.settled = True

    def _warn_of_repeats(self) -> None:
        """One peek is common. Taking the same few batches over and over is a mistake."""
        left = self._progress
        if left is None or left.finished or left.epoch_changes != self.sampler._epoch_changes():
            self._batches_repeated = 0
            return
        self._batches_repeated += left.handed
        if left.handed and self._batches_repeated > 1 and self.sampler._shuffle:
            warnings.warn(
                f"the previous pass was left before its end, so this one repeats the same batches "
                f"of epoch {left.plan.epoch}. To take a part of each epoch, call "
                f"loader.set_epoch(epoch) before each pass",
                stacklevel=user_stacklevel(),
            )

    def finish(self, progress: Progress) -> None:
        with self.lock:
            if progress is self._progress and not progress.finished:
                # A set_epoch during the pass has named the next one already.
                moves_epoch = self.sampler._epoch_changes() == progress.epoch_changes
                progress.finished, progress.moved_epoch = True, moves_epoch
                self.resume = Resume(progress.plan.epoch)
                if moves_epoch:
                    self.sampler.set_epoch(progress.plan.epoch + 1)
                progress.epoch_changes = self.sampler._epoch_changes()

    def reopen(self, progress: Progress) -> None:
        """Undoes as much of `finish` as has happened, for a last batch that Ctrl-C held back."""
        with self.lock:
            if progress is self._progress and progress.finished:
                self.resume = Resume(progress.plan.epoch, progress.plan.start)
                if progress.moved_epoch:
                    self.sampler.set_epoch(progress.plan.epoch)
                # One short of the count, it still shows that the user called set_epoch.
                progress.epoch_changes = self.sampler._epoch_changes() - (not progress.moved_epoch)
                progress.finished = False

    def batches_in(self, rows: int) -> int:
        batches, rest = divmod(rows, self.options.batch_size)
        return batches + (rest > 0 and not self.options.drop_last)

    def _is_under_way(self, progress: Progress) -> bool:
        plan = progress.plan
        if not progress.finished:
            return progress.settled and (progress.iterating or plan.epoch == self.sampler.epoch)
        # With uneven ranks, this one's last batch need not be the last of all.
        longest = -((plan.start - self.sampler.size) // plan.ranks[0])
        others_go_on = self.sampler._uneven and self.batches_in(longest) > plan.batches
        untouched = (
            not progress.exhausted and progress.epoch_changes == self.sampler._epoch_changes()
        )
        return others_go_on and untouched

    def place(self) -> Place:
        with self.lock:
            progress = self._progress
            if progress is None or not self._is_under_way(progress):
                return self.next_start()
            if progress.handed and self.options.workers and not self.options.enforce_ordering:
                raise ValueError(
                    "with enforce_ordering=False, the batches so far are not a prefix of the "
                    "epoch, so no state can resume it exactly: save between epochs, or enforce "
                    "ordering"
                )
            plan = progress.plan
            rows = progress.handed * self.options.batch_size * plan.ranks[0]
            return Place(plan.epoch, min(plan.start + rows, self.sampler.size))

    def state_dict(self) -> dict[str, Any]:
        return state_at(self.place(), self.sampler._order_key())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        resume = resume_from(state, self.sampler._order_key(), self.sampler.size)
        with self.lock:
            self.end_pass()
            self.sampler._take_loaded_place()
            self._progress, self.resume = None, resume
            self.sampler.set_epoch(resume.epoch)
            self.sampler._report_place_of(self.place)
