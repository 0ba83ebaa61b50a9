"""Hears the two tracer warnings that come from torch's Python code: for `len(x)` and `iter(x)`.

Torch has no hook for them, and Python's filters may hide them or turn them into errors. So while
a thread traces, `torch._tensor` sees a stand-in for the `warnings` module. The module itself is
never changed, and other threads get its own `warn` from the stand-in.
"""

from __future__ import annotations

import functools
import sys
import threading
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

Hear = Callable[[str, FrameType], None]

listeners: dict[int, Hear] = {}
"""For each thread that is tracing, what takes a warning's message and the frame that issued it."""


def _warn(hear: Hear, message: Any, category: Any = None, stacklevel: int = 1, **rest: Any) -> None:
    if getattr(category, "__name__", None) == "TracerWarning":
        hear(str(message), sys._getframe(1))
    else:
        warnings.warn(message, category, stacklevel + 1, **rest)


class _WarningsStandIn:
    def __getattr__(self, name: str) -> Any:
        hear = listeners.get(threading.get_ident()) if name == "warn" else None
        return getattr(warnings, name) if hear is None else functools.partial(_warn, hear)


_stand_in = _WarningsStandIn()


def _update_torch() -> None:
    if (module := sys.modules.get("torch._tensor")) is not None:
        # One statement without a call, so no other thread runs between the test and the store.
        module.warnings = _stand_in if listeners else warnings  # type: ignore[attr-defined]


def start_listening(hear: Hear) -> None:
    listeners[threading.get_ident()] = hear
    _update_torch()


def stop_listening(thread: int, hear: Hear) -> None:
    if listeners.get(thread) == hear:
        listeners.pop(thread, None)
    _update_torch()
