"""Where a loader stands: its next pass, and the state that it saves."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchshim._checks import integer, wrong_type
from torchshim.data.options import DataLoaderOptions
from torchshim.data.passes import Progress
from torchshim.data.samplers import MAX_EPOCH, Sampler

STATE_VERSION = 1


class Place(NamedTuple):
    epoch: int
    position: int  # rows of the epoch that all ranks together have had


class Position:
    """The sampler holds the epoch. This adds how far into it the loader is."""

    def __init__(self, sampler: Sampler, options: DataLoaderOptions) -> None:
        self.sampler = sampler
        self.options = options
        self.lock = threading.RLock()
        self.begun_by: int | None = None
        self._resume = Place(0, 0)
        self._progress: Progress | None = None

    def next_start(self) -> Place:
        epoch = self.sampler.epoch
        return self._resume if self._resume.epoch == epoch else Place(epoch, 0)

    def end_pass(self) -> None:
        if self._progress is not None:
            self._progress.end()

    def begin(self, start: Place, batches: int, wrapper_id: int) -> Progress:
        self.end_pass()
        self.begun_by = wrapper_id
        # Kept until the pass is through, so that a rank that only peeks stays in step.
        self._resume = start
        self._progress = Progress(*start, batches, self.sampler._epoch_changes())
        return self._progress

    def finish(self, progress: Progress) -> None:
        with self.lock:
            if progress is self._progress and not progress.finished:
                # A set_epoch during the pass has named the next one already.
                moves_epoch = self.sampler._epoch_changes() == progress.epoch_changes
                progress.finished, progress.moved_epoch = True, moves_epoch
                self._resume = Place(progress.epoch, 0)
                if moves_epoch:
                    self.sampler.set_epoch(progress.epoch + 1)
                progress.epoch_changes = self.sampler._epoch_changes()

    def reopen(self, progress: Progress) -> None:
        """Undoes as much of `finish` as has happened, for a last batch that Ctrl-C held back."""
        with self.lock:
            if progress is self._progress and progress.finished:
                self._resume = Place(progress.epoch, progress.start)
                if progress.moved_epoch:
                    self.sampler.set_epoch(progress.epoch)
                # One short of the count, it still shows that the user called set_epoch.
                progress.epoch_changes = self.sampler._epoch_changes() - (not progress.moved_epoch)
                progress.finished = False

    def batches_in(self, rows: int) -> int:
        batches, rest = divmod(rows, self.options.batch_size)
        return batches + (rest > 0 and not self.options.drop_last)

    def _is_under_way(self, progress: Progress) -> bool:
        if not progress.finished:
            return progress.iterating or progress.epoch == self.sampler.epoch
        # With uneven ranks, this one's last batch need not be the last of all.
        longest = -((progress.start - self.sampler.size) // self.sampler.num_replicas)
        others_go_on = self.sampler._uneven and self.batches_in(longest) > progress.batches
        untouched = (
            not progress.exhausted and progress.epoch_changes == self.sampler._epoch_changes()
        )
        return others_go_on and untouched

    def _place(self) -> Place:
        progress = self._progress
        if progress is None or not self._is_under_way(progress):
            return self.next_start()
        if progress.handed and self.options.workers and not self.options.enforce_ordering:
            raise ValueError(
                "with enforce_ordering=False, the batches so far are not a prefix of the epoch, so "
                "no state can resume it exactly: save between epochs, or enforce ordering"
            )
        rows = progress.handed * self.options.batch_size * self.sampler.num_replicas
        return Place(progress.epoch, min(progress.start + rows, self.sampler.size))

    def state_dict(self) -> dict[str, Any]:
        with self.lock:
            return {
                "version": STATE_VERSION,
                **self.sampler._order_key(),
                **self._place()._asdict(),
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise wrong_type("the state", "a dict from state_dict()", state)
        if "version" not in state:
            raise ValueError("this is not a loader's state: it has no 'version'")
        if integer("the state's version", state["version"], 1) > STATE_VERSION:
            raise ValueError(
                f"the state has version {state['version']}: upgrade torchshim to load it"
            )
        for key, ours in {**self.sampler._order_key(), "epoch": None, "position": None}.items():
            if key not in state:
                raise ValueError(f"the state is incomplete: it has no {key!r}")
            if ours is not None and state[key] != ours:
                advice = (
                    "; only ElasticSampler resumes on other ranks" if key == "num_replicas" else ""
                )
                raise ValueError(
                    f"the state is for {key}={state[key]!r}, but this loader has {ours!r}{advice}"
                )
        epoch = integer("the state's epoch", state["epoch"], 0, MAX_EPOCH)
        position = integer("the state's position", state["position"], 0, self.sampler.size)
        with self.lock:
            self.end_pass()
            self._progress, self._resume = None, Place(epoch, position)
            self.sampler.set_epoch(epoch)
