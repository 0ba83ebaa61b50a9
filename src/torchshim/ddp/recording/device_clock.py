"""Timing on a GPU without making the host wait for it."""

from __future__ import annotations

import collections
import contextlib
import ctypes
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

_MAX_SPANS = 256


class DeviceClock:
    """Measures between CUDA events, and reads an event only after the device has passed it.

    The host only launches work, so its own clock says little about a GPU job. On the device's
    clock, host work costs time exactly where it leaves the device idle.

    After a kernel has failed, every call of CUDA raises RuntimeError. The clock then stands still
    and raises nothing, so that the recording lives to see the job get that error itself.
    """

    def __init__(self, cuda: Any, device: Any, charge: Callable[[Any, int], None]) -> None:
        self._cuda, self._device, self._charge = cuda, device, charge
        self._spare: list[Any] = []
        self.spans: collections.deque[tuple[int, int]] = collections.deque(maxlen=_MAX_SPANS)
        """For each phase, the part of the host's time that the device waited for, in µs.

        The host may first have been blocked, as in `.item()`, by work that it launched earlier.
        """
        self._queued: collections.deque[tuple[Any, object, int, list[Callable[[], None]]]]
        self._queued = collections.deque()
        self._passed: Any = None
        self._stream: Any = None
        self.mark(None)

    def mark(self, phase: object, is_collective: bool = False) -> None:
        """Charges `phase` the time since the previous mark, once the device has passed this one."""
        with contextlib.suppress(RuntimeError):
            # An event would become part of the user's CUDA graph.
            if not self._cuda.is_current_stream_capturing():
                self._record(phase, is_collective)

    def _record(self, phase: object, is_collective: bool) -> None:
        stream = self._cuda.current_stream(self._device)
        if is_collective and stream != self._stream:
            return  # it overlaps with the model's work, as in FSDP2, and holds nothing up yet
        self._stream = stream
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
        event.record(stream)
        self._queued.append((event, phase, monotonic_ns() // 1000, []))
        self._charge_passed()

    def when_charged(self, action: Callable[[], None]) -> None:
        """Calls `action` once the marks so far are charged, and before any later one is."""
        if self._queued:
            self._queued[-1][3].append(action)
        else:
            action()

    def catch_up(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._charge_passed()

    def _charge_passed(self) -> None:
        while self._queued and self._queued[0][0].query():
            event, phase, host_us, actions = self._queued.popleft()
            if self._passed is None:
                self._passed = event
            # Events on two streams can pass in either order.
            elif (device_us := round(self._passed.elapsed_time(event) * 1000)) < 0:
                self._spare.append(event)
            else:
                self._charge(phase, device_us)
                self.spans.append((host_us - device_us, host_us))
                self._spare.append(self._passed)
                self._passed = event
            for action in actions:
                action()

    def memory_kib(self) -> int:
        """Reads the nested form of the statistics, which is much faster than `memory_allocated`."""
        try:
            statistics = self._cuda.memory_stats_as_nested_dict(self._device)
        except RuntimeError:  # a custom allocator keeps none
            return 0
        return int(statistics["allocated_bytes"]["all"]["current"]) // 1024 if statistics else 0

    def close(self) -> None:
        """Frees the events now. Left to the collector, they might be freed in a forked worker."""
        events = [*self._spare, *(each[0] for each in self._queued)]
        events += [] if self._passed is None else [self._passed]
        try:
            if events:
                events[0].query()
        except RuntimeError:
            # On a failed device, torch prints a warning for each event that is freed.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(events))
        self._spare.clear()
        self._queued.clear()
        self._passed = None
