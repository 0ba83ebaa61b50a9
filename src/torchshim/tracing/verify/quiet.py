"""Hiding the warnings of one thread. `warnings.catch_warnings` would hide those of all."""

from __future__ import annotations

import contextlib
import re
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torchshim._common.uninterrupted_exit import call_then_clean_up

T = TypeVar("T")


class _MessagePattern(threading.local):
    """Stands in for a filter's regular expression. Each thread has its own `match`."""

    pattern = "(?!)"
    # This matches nothing. It is a built-in because, in a Python function, another thread could run
    # and change the filters while this one iterates over them.
    match: Callable[[str], object] = frozenset[str]().__contains__

    def __reduce__(self) -> Any:
        return re.compile, (self.pattern,)


def call_quietly(function: Callable[[], T]) -> T:
    pattern = _MessagePattern()
    entry = ("ignore", pattern, Warning, None, 0)
    filters: Any = warnings.filters

    def call() -> T:
        pattern.match = id  # true for any message
        filters.insert(0, entry)
        return function()

    def remove_entry() -> None:
        vars(pattern).clear()
        # Another thread's catch_warnings may have put a copy in the list's place.
        current: Any = warnings.filters
        for each in (filters, current):
            with contextlib.suppress(ValueError):
                each.remove(entry)

    return call_then_clean_up(remove_entry, call)
