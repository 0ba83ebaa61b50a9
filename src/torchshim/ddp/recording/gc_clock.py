"""The time in Python's garbage collector, which holds up every thread."""

from __future__ import annotations

import collections
import functools
import itertools
from time import monotonic_ns


def _adding_the_time(total: collections.deque[int]) -> property:
    """Reading the property adds the clock's time to the one number in `total`."""
    sums = itertools.accumulate(iter(monotonic_ns, None))
    return property(functools.partial(next, map(total.append, sums)))


class GcClock:
    """`callback` is for `gc.callbacks`, which calls it with "start" or "stop" and a dict.

    It is made of built-in functions alone. A signal that arrives during a collection would run its
    handler in the next Python frame, and the collector drops any exception from a callback. So a
    Python function here would swallow Ctrl-C.
    """

    def __init__(self) -> None:
        self._starts, self._stops = (collections.deque([0], maxlen=1) for _ in range(2))
        events = {"start": _adding_the_time(self._starts), "stop": _adding_the_time(self._stops)}
        self.callback = functools.partial(getattr, type("Events", (), events)())
        self._total_us = 0

    def total_us(self) -> int:
        # The difference is negative while another thread collects.
        self._total_us = max(self._total_us, (self._stops[0] - self._starts[0]) // 1000)
        return self._total_us
