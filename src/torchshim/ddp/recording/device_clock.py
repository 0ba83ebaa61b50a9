"""Timing on a GPU without making the host wait for it."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any


class DeviceClock:
    """Measures between CUDA events, and reads an event only after the device has passed it.

    The host only launches work, so its own clock says little about a GPU job. On the device's
    clock, host work costs time exactly where it leaves the device idle.
    """

    def __init__(self, cuda: Any, device: Any, charge: Callable[[Any, int], None]) -> None:
        self._cuda, self._device, self._charge = cuda, device, charge
        self._spare: list[Any] = []
        self._queued: collections.deque[tuple[Any, object, list[Callable[[], None]]]]
        self._queued = collections.deque()
        self._passed: Any = None
        self.mark(None)

    def mark(self, phase: object) -> None:
        """Sooner or later, charges `phase` the microseconds since the previous mark."""
        if self._cuda.is_current_stream_capturing():
            return  # an event would become part of the user's CUDA graph
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
        event.record(self._cuda.current_stream(self._device))
        self._queued.append((event, phase, []))
        self.catch_up()

    def when_charged(self, action: Callable[[], None]) -> None:
        """Calls `action` once the marks so far are charged, and before any later one is."""
        if self._queued:
            self._queued[-1][2].append(action)
        else:
            action()

    def catch_up(self) -> None:
        while self._queued and self._queued[0][0].query():
            event, phase, actions = self._queued.popleft()
            if self._passed is not None:
                # Events on two streams can pass in either order.
                self._charge(phase, max(0, round(self._passed.elapsed_time(event) * 1000)))
                self._spare.append(self._passed)
            self._passed = event
            for action in actions:
                action()
