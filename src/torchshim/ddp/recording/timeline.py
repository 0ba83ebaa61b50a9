"""Cutting a training thread's time into phases, and each model's share of it into steps.

This runs several times in each step, when the caches are cold and every call counts.
"""

from __future__ import annotations

import functools
import threading
from time import monotonic_ns
from typing import Any

from torchshim.ddp.recording.device_clock import DeviceClock
from torchshim.ddp.recording.record_format import STEP_TIMES

Phase = tuple[int, int, "Track | None"]
"""Its column of `STEP_TIMES` for the model that owns it, its column for the others, its owner."""


def _phase(name: str, owner: Track | None = None) -> Phase:
    return STEP_TIMES.index(name), STEP_TIMES.index(f"others_{name}" if owner else name), owner


DATA, OTHER, OPTIMIZER, EVALUATION, WAIT = map(
    _phase, ("data", "other", "optimizer", "evaluation", "wait")
)


class Track:
    """The steps of one DDP model. Each runs from the end of one all-reduce to that of the next."""

    def __init__(self, cuda_device: Any) -> None:
        self.cuda_device = cuda_device
        self.timeline: Timeline | None = None
        self.forward, self.backward = _phase("forward", self), _phase("backward", self)
        self.iteration = 0  # as DDP counts: forwards outside no_sync
        self.done = 0
        self.forwards = 0  # in the current step
        self.optimizer_steps = 0
        self.will_reduce = False
        self.is_always_sampled = False  # by DDP, on the host's clock
        self.spent = [0] * len(STEP_TIMES)
        self.rows: list[tuple[int, ...]] = []  # as in STEP_COLUMNS, until they are written
        self._unsplit: tuple[tuple[int, ...], list[int]] | None = None

    @property
    def position(self) -> dict[str, int]:
        begun = self.done + bool(self.forwards)
        return {"done": self.done, "begun": begun, "optimizer_steps": self.optimizer_steps}

    def add_row(self, counts: tuple[int, ...], awaits_sample: bool = False) -> None:
        self._unsplit = (counts, self.spent) if awaits_sample else None
        if not awaits_sample:
            self.rows.append((*counts, *self.spent))
        self.forget_time()

    def forget_time(self) -> None:
        self.spent = [0] * len(STEP_TIMES)

    def split_backward(self, wait_us: int) -> None:
        """Completes the row that awaits DDP's sample."""
        if self._unsplit is not None:
            (counts, spent), self._unsplit = self._unsplit, None
            wait_us = max(0, min(wait_us, spent[self.backward[0]]))
            spent[self.backward[0]] -= wait_us
            spent[WAIT[0]] += wait_us
            self.rows.append((*counts, *spent))


class Timeline:
    """Every moment belongs to one phase: the innermost of those that the thread is in."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.tracks: list[Track] = []
        self.device_clock: DeviceClock | None = None
        self.phase = OTHER
        self.progress = 0  # forwards and optimizer steps begun
        self.calls = 0  # for batches and collectives: signs of life, but not of progress
        self.backward_depth = 0
        self.ddp_times_wait = False  # in this backward pass, which spares it a costly hook
        self.has_new_gradients = False
        self.loss_of: Track | None = None  # whose forward has ended, with no backward yet
        self._since_us = monotonic_ns() // 1000
        self._reached: list[Track] = []
        self._before_optimizer: dict[int, Phase] = {}

    def add(self, track: Track) -> None:
        import torch

        if track.timeline is not None:
            track.timeline.tracks.remove(track)
        if track.cuda_device is not None and self.device_clock is None:
            self.device_clock = DeviceClock(torch.cuda, track.cuda_device, self._charge)
        self.enter(self.phase)
        self.tracks.append(track)
        track.timeline = self

    def _charge(self, phase: Phase, microseconds: int) -> None:
        own, others, owner = phase
        for track in self.tracks:
            track.spent[own if owner is track else others] += microseconds

    def enter(self, phase: Phase, ended: Phase | None = None) -> Phase:
        """Returns the phase to enter again afterwards. `ended` renames the time up to now."""
        outer, self.phase = self.phase, phase
        since, self._since_us = self._since_us, monotonic_ns() // 1000
        if self.device_clock is None:
            self._charge(ended or outer, self._since_us - since)
        else:
            self.device_clock.mark(ended or outer)
        return outer

    def _after_loss(self) -> Phase | None:
        """As in DDP's own timings, the loss counts as a part of the backward pass."""
        if self.loss_of is not None and (self.phase is OTHER or self.phase is OPTIMIZER):
            return self.loss_of.backward
        return None

    def begin_data(self) -> Phase:
        self.calls += 1
        self.has_new_gradients = False
        return self.enter(DATA)

    def begin_wait(self) -> Phase:
        self.calls += 1
        return self.enter(WAIT, self._after_loss())

    def begin_evaluation(self) -> Phase:
        self.progress += 1
        return self.enter(EVALUATION)

    def begin_forward(self, track: Track, reduces: bool) -> Phase:
        self.progress += 1
        self.loss_of, self.has_new_gradients = None, False
        track.forwards += 1
        track.will_reduce |= reduces
        return self.enter(track.forward)

    def begin_backward(self) -> Phase:
        self.backward_depth += 1
        if self.backward_depth > 1:  # a checkpointed layer's pass, inside the outer one
            return self.phase
        self._reached, track = [], self.loss_of
        self.ddp_times_wait = False
        if track is not None:
            is_plain = track.will_reduce and track.forwards == 1 == len(self.tracks)
            self.ddp_times_wait = is_plain and track.is_always_sampled
            return self.enter(track.backward, self._after_loss())
        return self.enter(self.tracks[-1].backward if self.tracks else self.phase)

    def reach(self, track: Track, gradients: object) -> None:
        """The backward pass has come to this model's output."""
        if self.backward_depth and track not in self._reached:
            self._reached.append(track)
            self.enter(track.backward)

    def end_compute(self) -> None:
        for track in self._reached or self.tracks:
            if track.will_reduce and self.backward_depth:
                self.enter(WAIT)

    def end_backward(self, outer: Phase, has_accumulated: bool) -> None:
        self.enter(outer)
        self.backward_depth -= 1
        if self.backward_depth or not has_accumulated:
            return
        self.loss_of, self.has_new_gradients = None, True
        for track in self._reached or self.tracks:
            if track.will_reduce:
                track.done += 1
                end_ms = self._since_us // 1000
                counts = track.done, track.iteration, end_ms, track.forwards, track.optimizer_steps
                track.forwards, track.optimizer_steps, track.will_reduce = 0, 0, False
                if self.device_clock is None:
                    track.add_row(counts, self.ddp_times_wait)
                else:
                    self.device_clock.when_charged(functools.partial(track.add_row, counts))

    def sit_out(self, track: Track) -> None:
        """Counts a step of the other ranks that this one, having joined, only answers."""
        self.enter(self.phase)
        self.progress += 1
        track.done += 1
        if self.device_clock is None:
            track.forget_time()
        else:
            self.device_clock.when_charged(track.forget_time)

    def begin_optimizer(self, optimizer: int) -> None:
        """What is done to the gradients before it, such as clipping, counts as the optimizer."""
        self.progress += 1
        outer = self.enter(OPTIMIZER, OPTIMIZER if self.has_new_gradients else None)
        # After an exception in a step, its end never came and the earlier phase still stands.
        self._before_optimizer.setdefault(optimizer, outer)

    def end_optimizer(self, optimizer: int) -> None:
        self.has_new_gradients = False
        self.enter(self._before_optimizer.pop(optimizer, self.phase))
