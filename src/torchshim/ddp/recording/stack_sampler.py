"""Samples the training thread's stack, up to about thirty times a second."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from torchshim.ddp.recording.sites import UNKNOWN_SITE, Sites
from torchshim.ddp.recording.stacks import frame_of
from torchshim.ddp.recording.timeline import Timeline, Track

# Each sample holds the training thread up, and a long run has enough of them at a lower rate.
_FIRST_INTERVAL_MS = 30
_LAST_INTERVAL_MS = 90
_SLOWING = 1.01  # from one interval to the next
# A fixed interval could synchronize with the steps, and always hit the same line.
_GOLDEN_RATIO = 1.618034
_JITTER = 0.5
# Long steps need no more samples than short ones, which keeps the file's size for a step bounded.
_SAMPLES_IN_A_STEP = 12
_WRITE_INTERVAL_MS = 1000
_MAX_UNWRITTEN = 2000
_MODEL_PHASES = ("forward", "backward", "optimizer", "evaluation")


def site_of(timeline: Timeline, sites: Sites) -> tuple[int, bool]:
    """The thread's site, and whether the sample counts only if the device was idle then.

    On a GPU, the host's line inside a model says nothing of the device's work. The line that called
    the model is charged instead.
    """
    name, is_on_device = timeline.phase.name, timeline.device_clock is not None
    frame = frame_of(timeline.thread)
    only_caller = is_on_device and name in _MODEL_PHASES
    site = sites.of(frame, name, timeline.loop_code, only_caller, timeline.could_be_native)
    return site, is_on_device and not only_caller


class StackSampler:
    """Each sample stands for the time since the one before it.

    A call that holds the GIL delays the next sample until it returns, and so gets its whole time.
    """

    def __init__(self, track: Track, write: Callable[[dict[str, Any]], None], now_ms: int) -> None:
        self.track, self._write = track, write
        self.due_ms = now_ms + _FIRST_INTERVAL_MS
        self._interval_ms, self._turn = float(_FIRST_INTERVAL_MS), 0.0
        self._step, self._step_began_ms, self._step_ms = track.done, now_ms, 0
        self._undecided: collections.deque[tuple[int, int, bool]] = collections.deque()
        self._numbers = [now_ms]  # the start, and then a site and its milliseconds for each sample
        self._until_ms = self._written_ms = now_ms

    def add(self, now_ms: int, site: int, needs_idle_device: bool) -> None:
        is_new_step = self.track.done != self._step
        if is_new_step:
            self._step_ms = (now_ms - self._step_began_ms) // max(1, self.track.done - self._step)
            self._step, self._step_began_ms = self.track.done, now_ms
        longest = max(self._step_ms, now_ms - self._step_began_ms)
        self._interval_ms = min(self._interval_ms * _SLOWING, _LAST_INTERVAL_MS)
        self._turn = (self._turn + _GOLDEN_RATIO) % 1
        interval_ms = max(self._interval_ms, longest / _SAMPLES_IN_A_STEP)
        self.due_ms = now_ms + int(interval_ms * (1 + _JITTER * (self._turn - 0.5)))
        clock = self.track.timeline.device_clock if self.track.timeline else None
        if clock is None:
            self._keep(now_ms, site, is_new_step)
        else:
            self._undecided.append((now_ms, site, needs_idle_device))
            self._decide(list(clock.spans))
        is_due = is_new_step and now_ms - self._written_ms >= _WRITE_INTERVAL_MS
        if is_due or len(self._numbers) > _MAX_UNWRITTEN:
            self.flush()

    def _decide(self, spans: list[tuple[int, int]]) -> None:
        """Keeps the samples of the phases that the device has passed."""
        for idle_from_us, until_us in spans:
            while self._undecided and self._undecided[0][0] * 1000 <= until_us:
                at_ms, site, needs_idle_device = self._undecided.popleft()
                is_busy = needs_idle_device and at_ms * 1000 < idle_from_us
                self._keep(at_ms, UNKNOWN_SITE if is_busy else site, True)

    def _keep(self, at_ms: int, site: int, is_new_step: bool) -> None:
        numbers, elapsed = self._numbers, at_ms - self._until_ms
        self._until_ms = at_ms
        if len(numbers) > 1 and numbers[-2] == site and not is_new_step:
            numbers[-1] += elapsed
        else:
            numbers += site, elapsed

    def flush(self) -> None:
        numbers, self._numbers = self._numbers, [self._until_ms]
        self._written_ms = self._until_ms
        if len(numbers) > 1:
            self._write({"lines": numbers})
