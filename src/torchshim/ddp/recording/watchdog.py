"""A thread that notes where training stands still, so that a stuck job can be read while stuck."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from pathlib import Path

import torch.distributed as dist

from torchshim.ddp.recording.record_file import RecordFile
from torchshim.ddp.recording.record_format import (
    CONFIRMATION_SECONDS,
    HEARTBEAT_SECONDS,
    STEP_TIMES,
)
from torchshim.ddp.recording.signal_stacks import SignalStacks
from torchshim.ddp.recording.stacks import all_stacks, stack_of_thread, telling_frames
from torchshim.ddp.recording.timeline import Timeline, Track

_POLL_SECONDS = 0.25
_FIRST_NOTE_SECONDS = 0.5


class Watch:
    """One recording's standstills. It is noted ever less often, and in full after `hang_after`."""

    def __init__(self, hang_after: float, track: Track, file: RecordFile) -> None:
        self.hang_after = hang_after
        self._heartbeat = min(HEARTBEAT_SECONDS, hang_after / 3)  # while busy between two steps
        self._track, self._file = track, file
        self._seen = self._progress()
        self._calls = self._timeline.calls
        self._moved = self._called = self._written = time.monotonic()
        self._due = _FIRST_NOTE_SECONDS
        self._usual = self._longest = 0.0  # standstill, in the previous step and in this one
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
            self._longest = max(self._longest, still)
            if progress[1] != self._seen[1]:
                self._written = now  # a new step has written its row
                self._usual, self._longest = self._longest, 0.0
            elif self._is_noted or now - self._written >= self._heartbeat:
                self._write(now, 0)
            self._seen, self._moved = progress, now
            # A job whose every step is slow would otherwise be noted at every step.
            self._due = max(_FIRST_NOTE_SECONDS, 2 * self._usual)
            self._is_noted = self._is_hung = False
        elif still >= self.hang_after and not self._is_hung:
            self._is_noted = self._is_hung = True
            self._due = still + CONFIRMATION_SECONDS
            self._write(now, still, threads=all_stacks())
        elif still >= self._due or now - self._written >= HEARTBEAT_SECONDS:
            self._is_noted, self._due = True, 2 * still
            self._write(now, still)

    def _write(self, now: float, still: float, **more: object) -> None:
        self._written = now
        if not dist.is_initialized():  # training is over, whatever the script does now
            still, more = 0, {}
        stack = stack_of_thread(self._timeline.thread)
        phase = STEP_TIMES[self._timeline.phase[0]]
        # Without a hook, the all-reduce is known only as the last thing that the engine does.
        if self._timeline.ddp_times_wait and stack and stack[0].function == "_engine_run_backward":
            phase = "wait"
        standstill = {"still_s": round(still, 2), "phase": phase, "where": telling_frames(stack)}
        if now - self._called < still / 2:
            standstill["busy"] = True
        self._file.note({**self._track.position, **standstill, **more})


class _Watchdog:
    def __init__(self, stacks_path: Path) -> None:
        self.watches: list[Watch] = []
        self.stacks: SignalStacks | None = None
        with contextlib.suppress(OSError):  # the record file reports what is wrong with the folder
            stacks_path.parent.mkdir(parents=True, exist_ok=True)
            self.stacks = SignalStacks(stacks_path)
        self._stopped = threading.Event()
        self.thread = threading.Thread(target=self._run, name="torchshim watchdog", daemon=True)

    def _run(self) -> None:
        while watches := self.watches:
            soonest = min(watch.hang_after for watch in watches)
            pause = min(_POLL_SECONDS, soonest / 4)
            if self.stacks:
                self.stacks.set_alarm(pause + max(soonest, 1))
            if self._stopped.wait(pause):
                break
            if self.stacks:
                self.stacks.erase_outlived()
            for watch in watches:
                watch.look(time.monotonic())
        if self.stacks:
            self.stacks.cancel_alarm()

    def stop(self) -> None:
        self._stopped.set()
        self.thread.join()
        if self.stacks:
            self.stacks.close()


_running: _Watchdog | None = None


def stacks_path(folder: Path, rank: int) -> Path:
    """The file for the dumps of signal handlers, which all of a process's recordings share."""
    if _running is not None and _running.stacks is not None:
        return _running.stacks.path
    return folder / f"rank{rank}.{os.urandom(3).hex()}.stacks"


def start(watch: Watch, stacks: Path) -> None:
    global _running
    if _running is None:
        _running = _Watchdog(stacks)
        _running.watches = [watch]
        _running.thread.start()
    else:
        _running.watches = [*_running.watches, watch]


def stop(watch: Watch) -> None:
    global _running
    if _running is not None:
        _running.watches = [other for other in _running.watches if other is not watch]
        if not _running.watches:
            _running.stop()
            _running = None


def _forget_in_child() -> None:
    global _running
    if _running is not None and _running.stacks is not None:
        _running.stacks.unregister()
    _running = None


os.register_at_fork(after_in_child=_forget_in_child)
