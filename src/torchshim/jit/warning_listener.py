"""Catches the tracer's warnings before Python's filters see them.

Most come from C++, through `on_native_warning`. A few, such as the one for `len(x)`, come from
torch's Python code, so `warnings.warn` is wrapped while any thread traces. `catch_warnings` would
not do: it changes the filters of all threads, and the traced code may change them back.
"""

from __future__ import annotations

import sys
import threading
import warnings
from types import FrameType
from typing import Any

from torchshim._frames import first_frame_outside, library_prefixes, package_prefix


def warning_category() -> type[Warning]:
    return getattr(sys.modules.get("torch.jit"), "TracerWarning", UserWarning)


def _responsible_frame(frame: FrameType) -> FrameType | None:
    """None for torch's own layers, whose shape checks warn on every trace."""
    torch = package_prefix("torch")
    if frame.f_code.co_filename.startswith(package_prefix("torchshim")):
        return first_frame_outside(frame, library_prefixes())[0]
    frame = first_frame_outside(frame, (torch + "_tensor.py", package_prefix("numpy")))[0]
    return None if frame.f_code.co_filename.startswith(torch) else frame


class Listener:
    """Collects one trace's warnings, and issues each once at the user's line."""

    def __init__(self, *, quiet: bool = False) -> None:
        self.heard: dict[tuple[str, str, int], None] = {}  # message, file and line, in order
        # Raised inside an operator, a warning that the filters make an error would corrupt it.
        self._errors: list[Warning] = []
        self._quiet = quiet

    def hear(self, message: str, origin: FrameType) -> None:
        frame = _responsible_frame(origin)
        if frame is None:
            return
        file, line = frame.f_code.co_filename, frame.f_lineno
        is_new = (message, file, line) not in self.heard
        self.heard[message, file, line] = None
        if is_new and not self._quiet:
            try:
                module = frame.f_globals.get("__name__", "")
                warnings.warn_explicit(message, warning_category(), file, line, module)
            except Warning as error:
                self._errors.append(error.with_traceback(None))

    def raise_errors(self) -> None:
        """Raises the first warning that the filters made an error."""
        if self._errors:
            raise self._errors.pop(0)


_listeners: dict[int, Listener] = {}
_listeners_lock = threading.RLock()  # a finalizer may want it on the thread that holds it
_plain_warn: Any = warnings.warn


def _intercepting_warn(
    message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any
) -> None:
    listener = _listeners.get(threading.get_ident())
    if listener and getattr(category, "__name__", None) == "TracerWarning":
        listener.hear(str(message), sys._getframe(1))
    else:
        _plain_warn(message, category, max(stacklevel, 1) + 1, *args, **kwargs)


def on_native_warning(message: str) -> None:
    if listener := _listeners.get(threading.get_ident()):
        listener.hear(message, sys._getframe(1))
    else:
        warnings.warn(message, warning_category(), stacklevel=2)


def start_listening(listener: Listener) -> None:
    global _plain_warn
    with _listeners_lock:
        if not _listeners and warnings.warn is not _intercepting_warn:
            _plain_warn, warnings.warn = warnings.warn, _intercepting_warn
        _listeners[threading.get_ident()] = listener


def stop_listening(listener: Listener) -> None:
    with _listeners_lock:
        for thread, known in _listeners.copy().items():
            if known is listener:
                del _listeners[thread]
        if not _listeners and warnings.warn is _intercepting_warn:
            warnings.warn = _plain_warn
