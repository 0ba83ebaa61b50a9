"""A clock for the recorder that only `time.sleep` moves, so that every recorded time is exact."""

import concurrent.futures
import sys
import threading
import time
import types

from torchshim.ddp.recording import (
    activity,
    device_clock,
    instruments,
    process,
    record_file,
    stacks,
    timeline,
    watch,
    watchdog,
)
from torchshim.ddp.recording.signal_stacks import SignalStacks

TICK_NS = 5_000_000


class FakeClock:
    """Patches the process for good, so use it only in a job or in a test marked `isolated`.

    `time.sleep` then takes no real time. It advances the clock, and meanwhile has the watchdog
    sample and inspect the sleeping line. Waiting for another rank takes no time on this clock.
    """

    def __init__(self):
        self._ns = time.monotonic_ns() // 10**6 * 10**6 + 10**6
        self._epoch_ns = time.time_ns() - self._ns
        self._sleepers = {}
        # The recorder measures the training thread's CPU time, so ticks run on another thread.
        self._ticker = concurrent.futures.ThreadPoolExecutor(1)
        self._tick = watchdog.Watchdog._tick

        watchdog.Watchdog._tick = lambda _: 60
        SignalStacks.set_alarm = lambda *_: None
        if (current := instruments._current) is not None:
            with current.watchdog.lock:
                if current.watchdog.stacks is not None:
                    current.watchdog.stacks.cancel_alarm()

        clocks = {name: getattr(self, name) for name in ("monotonic", "monotonic_ns", "time_ns")}
        for module in (activity, record_file, watch, watchdog):
            module.time = types.SimpleNamespace(**vars(time) | clocks)
        timeline.monotonic_ns = device_clock.monotonic_ns = self.monotonic_ns
        time.sleep = self.sleep

        frames, seconds = stacks._current_frames, process.scheduler_seconds
        stacks._current_frames = lambda: frames() | self._sleepers
        process.scheduler_seconds = lambda thread: (seconds(thread)[0], 0)  # no wait for a core

    def monotonic_ns(self):
        return self._ns

    def monotonic(self):
        return self._ns / 1e9

    def time_ns(self):
        return self._epoch_ns + self._ns

    def sleep(self, seconds):
        if instruments._current is None:  # nothing records, as in a loader's worker
            self._ns += round(seconds * 1e9)
        elif seconds:
            # The real `time.sleep` has no frame, so the caller is the innermost one.
            self._sleepers[threading.get_ident()] = sys._getframe(1)
            self._ticker.submit(self._advance, round(seconds * 1e9)).result()
            del self._sleepers[threading.get_ident()]

    def _advance(self, nanoseconds):
        end, dog = self._ns + nanoseconds, instruments._current.watchdog
        while self._ns < end:
            self._ns = min(self._ns + TICK_NS, end)
            with dog.lock:
                self._tick(dog)
