"""Cutting a training thread's time into phases, and each model's share of it into steps.

This runs several times in each step, when the caches are cold and every call counts.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from time import monotonic_ns
from typing import Any, NamedTuple

from torchshim.ddp.recording.device_clock import DeviceClock
from torchshim.ddp.recording.failure import guarded
from torchshim.ddp.recording.gc_clock import GcClock
from torchshim.ddp.recording.process import MemoryGauge
from torchshim.ddp.recording.record_format import STEP_TIMES
from torchshim.ddp.recording.sites import LoopCode, loop_code_of

_COLUMNS = (*STEP_TIMES, "first_batch")
# Among short steps, only some read the memory.
_MEMORY_STEPS = 3
_MEMORY_INTERVAL_US = 100_000


class Phase(NamedTuple):
    own: int  # its column for the model that owns it
    others: int  # and for the process's other models
    owner: Track | None
    name: str


def _phase(name: str, owner: Track | None = None, column: str | None = None) -> Phase:
    own = _COLUMNS.index(column or name)
    return Phase(own, _COLUMNS.index(f"others_{name}") if owner else own, owner, name)


DATA, OTHER, OPTIMIZER, EVALUATION, WAIT, FORWARD, BACKWARD = map(
    _phase, ("data", "other", "optimizer", "evaluation", "wait", "forward", "backward")
)
FIRST_BATCH = _phase("data", column="first_batch")
CLOSURE = _phase("forward")
"""In an optimizer's step, before its closure has computed the gradients."""


class Track:
    """The steps of one model.

    With DDP, a step runs from the end of one all-reduce to that of the next. Without, it runs from
    the end of one optimizer step to that of the next.
    """

    def __init__(self, cuda_device: Any) -> None:
        self.cuda_device = cuda_device
        self.timeline: Timeline | None = None
        self.forward, self.backward = _phase("forward", self), _phase("backward", self)
        self.iteration = 0  # as DDP counts: forwards outside no_sync
        self.done = 0
        self.forwards = 0  # in the current step
        self.optimizer_steps = 0
        self.will_reduce = False
        self.announce_reduction: Callable[[], None] | None = None
        # The last backward passes with and without an all-reduce.
        self.reduced_at = self.unreduced_at = 0
        self.is_always_sampled = False  # DDP times every step, and on the host's clock
        self.spent = [0] * len(_COLUMNS)
        self.totals = 0, 0, 0  # the timeline's totals when the step began
        self.rows: list[tuple[int, ...]] = []  # as in STEP_COLUMNS, until they are written
        self._unsplit: tuple[tuple[int, ...], list[int], tuple[int, ...]] | None = None

    @property
    def position(self) -> dict[str, int]:
        begun = self.done + bool(self.forwards)
        return {"done": self.done, "begun": begun, "optimizer_steps": self.optimizer_steps}

    def add_row(self, counts: tuple[int, ...], details: tuple[int, ...], awaits: bool) -> None:
        """If it `awaits` DDP's sample, `split_backward` completes it."""
        self.spent[DATA.own] += self.spent[FIRST_BATCH.own]
        self._unsplit = (counts, self.spent, details) if awaits else None
        if not awaits:
            self.rows.append((*counts, *self.spent, *details))
        self.forget_time()

    def forget_time(self) -> None:
        self.spent = [0] * len(_COLUMNS)

    def split_backward(self, wait_us: int) -> None:
        if self._unsplit is not None:
            (counts, spent, details), self._unsplit = self._unsplit, None
            wait_us = max(0, min(wait_us, spent[BACKWARD.own]))
            spent[BACKWARD.own] -= wait_us
            spent[WAIT.own] += wait_us
            self.rows.append((*counts, *spent, *details))


class CapturedStep(NamedTuple):
    """A step that ended while a CUDA graph was being captured. Each replay makes it again."""

    track: Track
    forwards: int
    optimizer_steps: int


class Timeline:
    """Every moment belongs to one phase: the innermost of those that the thread is in.

    Each `begin_` method returns the phase to `leave` to afterwards.
    """

    def __init__(self, memory: MemoryGauge, gc_clock: GcClock) -> None:
        self.thread, self.native_thread = threading.get_ident(), threading.get_native_id()
        self.tracks: list[Track] = []
        self.device_clock: DeviceClock | None = None
        self.phase = OTHER
        self.progress = 0  # forward passes, backward passes and optimizer steps begun
        self.calls = 0  # batches fetched and collectives called: signs of life, not of progress
        self.backwards = self.backward_depth = self.input_bytes = 0
        # DDP's own timings give this pass's wait, which saves a costly hook.
        self.ddp_times_wait = False
        self.loss_of: Track | None = None  # the model whose forward has ended, with no backward yet
        self.loop_code: LoopCode = {}
        self.could_be_native = False  # whether the loader that the thread waits for would be native
        self.backward_call: object = None  # tells apart the lines that call backward()
        self.captured: list[CapturedStep] | None = None  # a list while a CUDA graph is captured
        self._memory, self._gc_clock = memory, gc_clock
        self._memory_kib, self._memory_us = (0, 0), 0
        self._since_us = monotonic_ns() // 1000
        self._is_pass_new = self._accumulates = False
        self._backwards_seen = 0  # since a track was added
        self._reached: list[Track] = []
        self._before_optimizer: dict[int, Phase] = {}

    def add(self, track: Track) -> None:
        import torch

        if track.timeline is not None:
            track.timeline.remove(track)
        if track.cuda_device is not None and self.device_clock is None:
            self.device_clock = DeviceClock(torch.cuda, track.cuda_device, self._charge)
        self._enter(self.phase)
        self.tracks.append(track)
        track.timeline, track.totals, self._backwards_seen = self, self._totals(), 0

    def remove(self, track: Track) -> None:
        self.tracks.remove(track)
        if self.loss_of is track:
            self.loss_of = None
        if not self.tracks and self.device_clock is not None:
            self.device_clock.close()
            self.device_clock = None

    def _totals(self) -> tuple[int, int, int]:
        return self._gc_clock.total_us(), self.backwards, self.input_bytes

    def _charge(self, phase: Phase, microseconds: int) -> None:
        own, others, owner, _ = phase
        for track in self.tracks:
            track.spent[own if owner is track else others] += microseconds

    def _enter(self, phase: Phase) -> Phase:
        outer, self.phase = self.phase, phase
        since, self._since_us = self._since_us, monotonic_ns() // 1000
        if self.device_clock is None:
            self._charge(outer, self._since_us - since)
        else:
            self.device_clock.mark(outer, is_collective=phase is WAIT or outer is WAIT)
        return outer

    @guarded
    def leave(self, outer: Phase | None) -> None:
        self._enter(outer or OTHER)

    @guarded
    def begin_pass(self) -> Phase:
        self.calls += 1
        self._is_pass_new = True
        return self._enter(FIRST_BATCH)

    @guarded
    def begin_data(self) -> Phase:
        self.calls += 1
        is_first, self._is_pass_new = self._is_pass_new or self.phase is FIRST_BATCH, False
        return self._enter(FIRST_BATCH if is_first else DATA)

    @guarded
    def begin_wait(self) -> Phase:
        self.calls += 1
        return self._enter(WAIT)

    @guarded
    def begin_evaluation(self) -> Phase:
        self.progress += 1
        return self._enter(EVALUATION)

    def begin_forward(self, input_bytes: int, track: Track | None, reduces: bool) -> Phase:
        """`track` is None for a module that is no DDP model."""
        self.progress += 1
        self.input_bytes += input_bytes
        if track is None:
            return self._enter(FORWARD)
        self.loss_of = None
        track.forwards += 1
        track.will_reduce |= reduces
        return self._enter(track.forward)

    def begin_backward(self, accumulates: bool, call: object) -> Phase:
        self.backward_depth += 1
        if self.backward_depth > 1:  # a checkpointed layer's pass, inside the outer one
            return self.phase
        self.progress += 1
        self._backwards_seen += 1
        if not self._backwards_seen & (self._backwards_seen - 1):  # at passes 1, 2, 4, 8 and so on
            self.loop_code = self.loop_code | loop_code_of(sys._getframe())
        self.backward_call = call
        self._reached, self._accumulates, track = [], accumulates, self.loss_of
        self.ddp_times_wait = False
        if track is not None:
            is_plain = track.will_reduce and track.forwards == 1 == len(self.tracks)
            self.ddp_times_wait = is_plain and track.is_always_sampled
        if len(self.tracks) == 1:  # with more, hooks on their outputs tell which are reached
            self._announce(self.tracks[0])
        return self._enter(track.backward if track else BACKWARD)

    def _announce(self, track: Track) -> None:
        if self._accumulates and track.will_reduce and track.announce_reduction is not None:
            track.announce_reduction()

    @guarded
    def reach(self, track: Track, gradients: object) -> None:
        """The backward pass has come to this model's output."""
        if self.backward_depth and track not in self._reached:
            self._reached.append(track)
            self._announce(track)
            self._enter(track.backward)

    @guarded
    def end_compute(self) -> None:
        if self.backward_depth and any(t.will_reduce for t in self._reached or self.tracks):
            self._enter(WAIT)

    def end_backward(self, outer: Phase, has_accumulated: bool) -> bool:
        """Says whether this was a whole pass, which has added to the gradients."""
        self.backward_depth -= 1
        if not self.backward_depth:
            self.backward_call = None
        is_whole = has_accumulated and not self.backward_depth
        self._enter(OPTIMIZER if outer is CLOSURE and is_whole else outer)
        if is_whole:
            self.backwards += 1
            for track in self._reached or self.tracks:
                if track.will_reduce:
                    track.will_reduce, track.reduced_at = False, self.backwards
                    self.end_step(track, self.ddp_times_wait)
                elif self._reached or track is self.loss_of:
                    track.unreduced_at = self.backwards
            self.loss_of = None
        return is_whole

    def end_step(self, track: Track, awaits_sample: bool = False) -> None:
        """The step ends where the thread last changed its phase."""
        if self.captured is not None:
            self.captured.append(CapturedStep(track, track.forwards, track.optimizer_steps))
            track.forwards = track.optimizer_steps = 0
            return
        track.done += 1
        now_us, clock = self._since_us, self.device_clock
        counts = track.done, track.iteration, now_us // 1000, track.forwards, track.optimizer_steps
        track.forwards = track.optimizer_steps = 0
        before, now = track.totals, self._totals()
        track.totals = now
        if not track.done % _MEMORY_STEPS or now_us - self._memory_us > _MEMORY_INTERVAL_US:
            self._memory_kib = self._memory.kib(), clock.memory_kib() if clock else 0
            self._memory_us = now_us
        details = now[0] - before[0], now[1] - before[1], now[2] - before[2], *self._memory_kib
        if clock is None:
            track.add_row(counts, details, awaits_sample)
        else:
            clock.when_charged(functools.partial(track.add_row, counts, details, False))

    def repeat_step(self, step: CapturedStep) -> None:
        if (track := step.track) in self.tracks:
            track.forwards, track.optimizer_steps = step.forwards, step.optimizer_steps
            self.end_step(track)

    def sit_out(self, track: Track) -> None:
        """Counts a step in which this rank, under `join()`, only answers the all-reduce."""
        self._enter(self.phase)
        self.progress += 1
        track.done += 1
        if self.device_clock is None:
            track.forget_time()
        else:
            self.device_clock.when_charged(track.forget_time)

    def begin_optimizer(self, optimizer: int, has_closure: bool) -> None:
        self.progress += 1
        outer = self._enter(CLOSURE if has_closure else OPTIMIZER)
        # After an exception in a step, its end never came and the earlier phase still stands.
        self._before_optimizer.setdefault(optimizer, outer)

    def end_optimizer(self, optimizer: int) -> None:
        self._enter(self._before_optimizer.pop(optimizer, self.phase))
