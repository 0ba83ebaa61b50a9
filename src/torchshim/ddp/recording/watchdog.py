"""The thread that samples the training thread's stack, and checks that it makes progress."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from torchshim.ddp.recording.failure import guarded
from torchshim.ddp.recording.signal_stacks import SignalStacks
from torchshim.ddp.recording.sites import Sites
from torchshim.ddp.recording.stack_sampler import StackSampler, site_of
from torchshim.ddp.recording.watch import Watch

_POLL_SECONDS = 0.25
_LOOK_SLACK_MS = 60


class Watchdog:
    """Change its lists only while holding `lock`, so that nothing is used after its removal."""

    def __init__(self, sites: Sites) -> None:
        self.watches: list[Watch] = []
        self.samplers: list[StackSampler] = []
        self.checks: list[Callable[[], None]] = []  # called at each look
        self.stacks: SignalStacks | None = None
        self.lock = threading.RLock()
        self._sites = sites
        self._is_stopped = False
        self._next_look = 0.0
        self._bell = threading.Lock()  # lighter than an event, in a thread that wakes this often
        self._bell.acquire()
        self._thread = threading.Thread(target=self._run, name="torchshim watchdog", daemon=True)
        self._thread.start()

    def keep_stacks(self, folder: Path, rank: int) -> str:
        """Opens the process's one file for stack dumps from signal handlers. Returns its name."""
        if self.stacks is None:
            self.stacks = SignalStacks(folder / f"rank{rank}.{os.urandom(3).hex()}.stacks")
        return self.stacks.path.name

    def wake(self) -> None:
        """Call it after adding a watch or a sampler, while holding `lock`."""
        self._next_look = 0.0
        if self._bell.locked():
            self._bell.release()

    def _run(self) -> None:
        pause: float | None = _POLL_SECONDS
        while pause is not None:
            self._bell.acquire(True, pause)
            with self.lock:
                pause = None if self._is_stopped else self._tick()
        if self.stacks:
            self.stacks.cancel_alarm()

    @guarded
    def _tick(self) -> float:
        """Takes the samples and makes the checks that are due. Returns the seconds to sleep."""
        now = time.monotonic()
        now_ms, found = int(now * 1000), {}
        next_ms = math.inf
        for sampler in self.samplers:
            if now_ms >= sampler.due_ms and (timeline := sampler.track.timeline) is not None:
                if timeline not in found:
                    found[timeline] = site_of(timeline, self._sites)
                sampler.add(now_ms, *found[timeline])
            next_ms = min(next_ms, sampler.due_ms)
        if now >= self._next_look:
            self._look(now)
        # A look can wait a little for the next sample, which saves waking up for it.
        if next_ms > self._next_look * 1000 + _LOOK_SLACK_MS:
            next_ms = self._next_look * 1000
        return max(0, next_ms + 1 - now_ms) / 1000

    def _look(self, now: float) -> None:
        soonest = min((watch.hang_after for watch in self.watches), default=None)
        pause = min(_POLL_SECONDS, (soonest or 1) / 4)
        self._next_look = now + pause
        if self.stacks:
            # Setting an alarm for 0 seconds turns it off.
            self.stacks.set_alarm(0 if soonest is None else 2 * pause + max(soonest, 1))
            self.stacks.erase_outlived()
        for watch in list(self.watches):
            watch.look(now)
        for check in list(self.checks):
            check()

    def stop(self) -> None:
        with self.lock:
            self._is_stopped = True
            self.wake()
        self._thread.join()
        if self.stacks:
            self.stacks.close()
