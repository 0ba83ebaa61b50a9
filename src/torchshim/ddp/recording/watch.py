"""Notes where training makes no progress, so that a stuck job can be read while it is stuck."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from torchshim.ddp.recording.activity import Activity
from torchshim.ddp.recording.record_format import CONFIRMATION_SECONDS, HEARTBEAT_SECONDS
from torchshim.ddp.recording.stacks import all_stacks, frame_of, stack_of_thread, telling_frames
from torchshim.ddp.recording.timeline import Timeline, Track

_FIRST_NOTE_SECONDS = 0.5
_LONGEST_LOOK_SECONDS = 5.0


class Watch:
    """Notes a lack of progress at doubling intervals, and with all stacks after `hang_after`."""

    def __init__(
        self,
        hang_after: float,
        track: Track,
        note: Callable[[dict[str, Any]], None],
        is_over: Callable[[], bool],
    ) -> None:
        self.hang_after = hang_after
        self._heartbeat = min(HEARTBEAT_SECONDS, hang_after / 3)  # while busy between two steps
        self._track, self._note, self._is_over = track, note, is_over
        self._seen = self._progress()
        self._calls = self._timeline.calls
        self._moved = self._called = self._written = time.monotonic()
        self._worked = self._looked = self._moved
        self._activity: Activity | None = None
        self._work: str | None = None  # the latest kind of work seen since progress stopped
        self._due = _FIRST_NOTE_SECONDS
        self._usual = self._longest = 0.0  # the longest pause in the last step, and in this one
        self._is_noted = self._is_hung = False

    @property
    def _timeline(self) -> Timeline:
        assert self._track.timeline is not None
        return self._track.timeline

    def _progress(self) -> tuple[int, int]:
        return self._timeline.progress, self._track.iteration

    def look(self, now: float) -> None:
        progress, still = self._progress(), now - self._moved
        if self._calls != self._timeline.calls:
            self._calls, self._called = self._timeline.calls, now
        if progress != self._seen:
            self._begin_again(now, progress)
            return
        self._look_for_work(now, still)
        is_quiet = now - self._worked >= self.hang_after
        if is_quiet != self._is_hung:
            self._is_noted, self._is_hung = True, is_quiet
            self._due = still + CONFIRMATION_SECONDS
            self._write(now, still, **({"threads": all_stacks()} if is_quiet else {}))
        elif still >= self._due or now - self._written >= HEARTBEAT_SECONDS:
            self._is_noted, self._due = True, 2 * still
            self._write(now, still)

    def _begin_again(self, now: float, progress: tuple[int, int]) -> None:
        self._longest = max(self._longest, now - self._moved)
        self._activity = self._work = None
        if progress[1] != self._seen[1]:
            self._written = now  # a new step has written its row
            self._usual, self._longest = self._longest, 0.0
        elif self._is_noted or now - self._written >= self._heartbeat:
            self._write(now, 0)
        self._seen, self._moved, self._worked = progress, now, now
        # A job whose every step is slow would otherwise be noted at every step.
        self._due = max(_FIRST_NOTE_SECONDS, 2 * self._usual)
        self._is_noted = self._is_hung = False

    def _look_for_work(self, now: float, still: float) -> None:
        interval = min(_LONGEST_LOOK_SECONDS, self.hang_after / 4, still / 4)
        if still < min(self._usual, self.hang_after / 4) or now - self._looked < interval:
            return
        self._looked, timeline = now, self._timeline
        if self._activity is None:
            self._activity = Activity(timeline)
            return
        work = self._activity.since_last_look(frame_of(timeline.thread))
        if work is not None and timeline.phase.name != "wait":
            self._work, self._worked = work, now

    def _write(self, now: float, still: float, **more: object) -> None:
        self._written = now
        if self._is_over():
            still, more = 0, {}
        stack = stack_of_thread(self._timeline.thread)
        phase = self._timeline.phase.name
        # Without a hook, the all-reduce is known only as the last thing that the engine does.
        is_in_engine = stack and stack[0].function == "_engine_run_backward"
        if self._timeline.ddp_times_wait and is_in_engine:
            phase = "wait"
        note = {"still_s": round(still, 2), "phase": phase, "where": telling_frames(stack)}
        if still and self._work is not None and phase != "wait":
            note |= {"work": self._work, "quiet_s": round(now - self._worked, 2)}
        if now - self._called < still / 2:
            note["busy"] = True
        self._note({**self._track.position, **note, **more})
