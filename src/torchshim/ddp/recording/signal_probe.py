"""Noting that a script has handled a request to end, since it may then exit as if it were done."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import signal
import threading
from typing import Any

from torchshim.ddp.recording.observations import Observations
from torchshim.ddp.recording.patches import Patches, pass_through_compiler
from torchshim.ddp.recording.record_file import uptime_ms

# Schedulers announce a preemption with any of these.
_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)


class _NotingHandler:
    def __init__(self, seen: Observations, handler: Any) -> None:
        self.seen, self.handler = seen, handler

    @pass_through_compiler
    def __call__(self, number: int, frame: Any) -> Any:
        self.seen.signal = signal.Signals(number).name, uptime_ms()
        return self.handler(number, frame)


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _NotingHandler) else handler


def install(patches: Patches, seen: Observations) -> None:
    """The script never sees the wrapper: `signal.signal` and `getsignal` give its own handler."""
    set_handler, get_handler = _signal.signal, _signal.getsignal

    def set_noting_handler(number: int, handler: Any, /) -> Any:
        is_own = callable(handler) and handler is not signal.default_int_handler
        is_noted = is_own and number in _SIGNALS and seen.is_on
        return _unwrapped(
            set_handler(number, _NotingHandler(seen, handler) if is_noted else handler)
        )

    def set_again(setter: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                handler = _unwrapped(get_handler(number))
                if callable(handler) and handler is not signal.default_int_handler:
                    setter(number, handler)

    patches.replace(_signal, "signal", set_noting_handler)
    patches.replace(_signal, "getsignal", lambda number, /: _unwrapped(get_handler(number)))
    set_again(set_noting_handler)
    patches.callback(set_again, set_handler)
