"""Catches the tracer's warnings before Python's filters see them.

Most come from C++, through `on_native_warning`, and two from torch's Python code. `catch_warnings`
would not do: it changes the filters of all threads, and the traced code may change them back.
"""

from __future__ import annotations

import sys
import threading
import warnings
from types import FrameType

from torchshim._common.stack_frames import first_frame_outside, library_prefixes, package_prefix
from torchshim._workarounds.tensor_warnings import listeners


def warning_category() -> type[Warning]:
    return getattr(sys.modules.get("torch.jit"), "TracerWarning", UserWarning)


def _responsible_frame(frame: FrameType) -> FrameType | None:
    """The user's frame to blame, or None inside torch's layers, whose shape checks always warn."""
    torch = package_prefix("torch")
    if frame.f_code.co_filename.startswith(package_prefix("torchshim")):
        return first_frame_outside(frame, library_prefixes())[0]
    frame = first_frame_outside(frame, (torch + "_tensor.py", package_prefix("numpy")))[0]
    return None if frame.f_code.co_filename.startswith(torch) else frame


class WarningListener:
    """Collects one trace's warnings, and issues each once at the user's line."""

    def __init__(self, *, quiet: bool = False) -> None:
        self.heard: dict[tuple[str, str, int], None] = {}  # message, file and line, in order
        # Warnings that the filters turn into errors are raised later, because an exception inside
        # an operator would corrupt the trace.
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


def on_native_warning(message: str) -> None:
    if hear := listeners.get(threading.get_ident()):
        hear(message, sys._getframe(1))
    else:
        warnings.warn(message, warning_category(), stacklevel=2)
