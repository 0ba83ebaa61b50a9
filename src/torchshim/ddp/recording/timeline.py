"""Cutting a training thread's time into phases, and each model's share of it into steps."""

from __future__ import annotations

import collections
import functools
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from torchshim.ddp.recording.clocks import DeviceClock, HostClock, Totals

DATA, OTHER, OPTIMIZER, EVALUATION, WAIT = "data", "other", "optimizer", "evaluation", "wait"
FORWARD, BACKWARD = "forward", "backward"
_SHARED = (DATA, OTHER, OPTIMIZER, EVALUATION, WAIT)


class Step(NamedTuple):
    """From the end of one all-reduce to the end of the next, which all ranks reach together."""

    number: int
    iteration: int
    end_ns: int
    forwards: int
    optimizer_steps: int
    microseconds: list[int]  # as in STEP_TIMES


class Track:
    """The steps of one DDP model."""

    def __init__(self, cuda_device: Any, deliver: Callable[[Step], None]) -> None:
        self.cuda_device = cuda_device
        self.timeline: Timeline | None = None
        self.forward, self.backward = (FORWARD, id(self)), (BACKWARD, id(self))
        self.iteration = 0  # as DDP counts: forwards outside no_sync
        self.done = 0
        self.forwards = 0  # in the current step
        self.optimizer_steps = 0
        self.will_reduce = False
        self._deliver = deliver
        self._before: list[int] | None = None

    def end_step(self, timeline: Timeline) -> None:
        self.done += 1
        counts = self.done, self.iteration, time.time_ns(), self.forwards, self.optimizer_steps
        self.forwards, self.optimizer_steps, self.will_reduce = 0, 0, False
        timeline.clock.when_known(functools.partial(self._measure, timeline.clock.totals, counts))

    def restart(self) -> None:
        """The next step is not timed, because it has no all-reduce on this clock to start from."""
        self._before = None

    def _measure(self, totals: Totals, counts: tuple[int, int, int, int, int]) -> None:
        now = [totals[phase] for phase in (*_SHARED, self.forward, self.backward)] + [0, 0]
        for phase, spent in totals.items():
            if isinstance(phase, tuple) and phase[1] != id(self):
                now[-2 if phase[0] == FORWARD else -1] += spent
        before, self._before = self._before or now, now
        self._deliver(Step(*counts, [(a - b) // 1000 for a, b in zip(now, before, strict=True)]))


class Timeline:
    """Every moment belongs to one phase: the innermost of those that the thread is in."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.tracks: list[Track] = []
        self.clock: HostClock | DeviceClock = HostClock(collections.defaultdict(int))
        self.phase: object = OTHER
        self.progress = 0  # forwards and optimizer steps begun
        self.backward_depth = 0
        self._loss_of: Track | None = None  # whose forward has ended, with no backward yet
        self._has_new_gradients = False
        self._in_backward: set[Track] = set()
        self._before_optimizer: dict[int, object] = {}

    @property
    def phase_name(self) -> str:
        phase = self.phase
        return str(phase[0] if isinstance(phase, tuple) else phase)

    def add(self, track: Track) -> None:
        import torch

        if track.timeline is not None:
            track.timeline.tracks.remove(track)
        if track.cuda_device is not None and isinstance(self.clock, HostClock):
            self.clock = DeviceClock(self.clock.totals, torch.cuda, track.cuda_device)
        self.tracks.append(track)
        track.timeline = self
        track.restart()

    def enter(self, phase: object) -> object:
        """Returns the phase to enter again afterwards."""
        outer = self.phase
        self.clock.charge(outer)
        self.phase = phase
        return outer

    def _enter_after_loss(self, phase: object) -> object:
        """As in DDP's own timings, the loss counts as a part of the backward pass."""
        outer = self.phase
        if self._loss_of is not None and outer in (OTHER, OPTIMIZER):
            self.phase = self._loss_of.backward
        self.enter(phase)
        return outer

    def begin_data(self) -> object:
        self._has_new_gradients = False
        return self.enter(DATA)

    def begin_wait(self) -> object:
        return self._enter_after_loss(WAIT)

    def begin_evaluation(self) -> object:
        self.progress += 1
        return self.enter(EVALUATION)

    def begin_forward(self, track: Track, reduces: bool) -> object:
        self.progress += 1
        self._loss_of, self._has_new_gradients = None, False
        track.forwards += 1
        track.will_reduce |= reduces
        return self.enter(track.forward)

    def end_forward(self, track: Track, outer: object) -> None:
        self._loss_of = track
        self.enter(outer)

    def begin_backward(self) -> object:
        """A checkpointed layer runs a backward pass inside the outer one."""
        self.backward_depth += 1
        if self.backward_depth > 1:
            return self.phase
        self._in_backward.clear()
        awaited = (track for track in reversed(self.tracks) if track.will_reduce)
        owner = self._loss_of or next(awaited, None)
        return self._enter_after_loss(owner.backward if owner else self.phase)

    def reach(self, track: Track) -> None:
        """The backward pass has come to this model's output."""
        if self.backward_depth and track not in self._in_backward:
            self._in_backward.add(track)
            self.enter(track.backward)

    def end_compute(self) -> None:
        if any(track.will_reduce for track in self._in_backward or self.tracks):
            self.enter(WAIT)

    def end_backward(self, outer: object, has_accumulated: bool) -> None:
        self.enter(outer)
        self.backward_depth -= 1
        if has_accumulated and not self.backward_depth:
            self._loss_of, self._has_new_gradients = None, True
            for track in self._in_backward or self.tracks:
                if track.will_reduce:
                    track.end_step(self)

    def begin_optimizer(self, optimizer: int) -> None:
        """What is done to the gradients before it, such as clipping, counts as the optimizer."""
        self.progress += 1
        # After an exception in a step, its end never came and the earlier phase still stands.
        self._before_optimizer.setdefault(optimizer, self.phase)
        if self._has_new_gradients and self.phase == OTHER:
            self.phase = OPTIMIZER
        self.enter(OPTIMIZER)

    def end_optimizer(self, optimizer: int) -> None:
        self._has_new_gradients = False
        self.enter(self._before_optimizer.pop(optimizer, self.phase))
