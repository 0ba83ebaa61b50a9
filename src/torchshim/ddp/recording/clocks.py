"""Adding up where a thread's time goes, on the host or on its GPU."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable
from typing import Any

Totals = collections.defaultdict[object, int]
"""Nanoseconds so far, by phase."""


class HostClock:
    def __init__(self, totals: Totals) -> None:
        self.totals = totals
        self._since = time.monotonic_ns()

    def charge(self, phase: object) -> None:
        """Gives the time since the last call to `phase`."""
        now = time.monotonic_ns()
        self.totals[phase] += now - self._since
        self._since = now

    def when_known(self, action: Callable[[], None]) -> None:
        """Calls `action` once the totals hold all that has been charged so far, and no more."""
        action()

    def catch_up(self) -> None:
        pass


class DeviceClock:
    """Measures between CUDA events, and reads an event only after the device has passed it.

    The host only launches work, so its own clock says little about a GPU job. On the device's
    clock, host work costs time exactly where it leaves the device idle.
    """

    def __init__(self, totals: Totals, cuda: Any, device: Any) -> None:
        self.totals = totals
        self._cuda, self._device = cuda, device
        self._spare: list[Any] = []
        self._queued: collections.deque[tuple[Any, object, list[Callable[[], None]]]]
        self._queued = collections.deque()
        self._passed: Any = None
        self.charge(None)

    def charge(self, phase: object) -> None:
        if self._cuda.is_current_stream_capturing():
            return  # an event would become part of the user's CUDA graph
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
        event.record(self._cuda.current_stream(self._device))
        self._queued.append((event, phase, []))
        self.catch_up()

    def when_known(self, action: Callable[[], None]) -> None:
        if self._queued:
            self._queued[-1][2].append(action)
        else:
            action()

    def catch_up(self) -> None:
        while self._queued and self._queued[0][0].query():
            event, phase, actions = self._queued.popleft()
            if self._passed is not None:
                # Events on two streams can pass in either order.
                self.totals[phase] += max(0, round(self._passed.elapsed_time(event) * 1e6))
                self._spare.append(self._passed)
            self._passed = event
            for action in actions:
                action()
