"""A thread that notes where training stands still, so that a stuck job can be read while stuck."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from torchshim.ddp.recording.record_format import HEARTBEAT_SECONDS
from torchshim.ddp.recording.signal_stacks import SignalStacks
from torchshim.ddp.recording.stacks import all_stacks

_POLL_SECONDS = 0.25
_FIRST_NOTE_SECONDS = 0.5


class Watch:
    """One recording's standstills. It is noted ever less often, and in full after `hang_after`."""

    def __init__(
        self,
        hang_after: float,
        progress: Callable[[], tuple[int, int]],
        note: Callable[..., None],
    ) -> None:
        self.hang_after = hang_after
        self._heartbeat = min(HEARTBEAT_SECONDS, hang_after / 3)  # while busy between two steps
        self._progress, self._note = progress, note
        self._seen = progress()
        self._moved = self._written = time.monotonic()
        self._due = _FIRST_NOTE_SECONDS
        self._usual = [0.0, 0.0]  # the latest two stretches without progress
        self._is_noted = self._is_hung = False

    def look(self, now: float) -> None:
        progress, still = self._progress(), now - self._moved
        if progress != self._seen:
            if progress[1] != self._seen[1]:
                self._written = now  # a new step has written its row
            elif self._is_noted or now - self._written >= self._heartbeat:
                self._write(now, 0)
            self._seen, self._moved, self._usual = progress, now, [self._usual[1], still]
            # A job whose every step is slow would otherwise be noted at every step.
            self._due = max(_FIRST_NOTE_SECONDS, 2 * min(self._usual))
            self._is_noted = self._is_hung = False
        elif still >= self.hang_after and not self._is_hung:
            self._is_noted = self._is_hung = True
            self._write(now, still, threads=all_stacks())
        elif still >= self._due or now - self._written >= HEARTBEAT_SECONDS:
            self._is_noted, self._due = True, 2 * still
            self._write(now, still)

    def _write(self, now: float, still: float, **more: object) -> None:
        self._written = now
        self._note(still_s=round(still, 2), **more)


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
                self.stacks.erase()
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
