"""The text that faulthandler leaves beside a recorder's file."""

from __future__ import annotations

import re
from pathlib import Path

from torchshim.ddp.reading.history import History
from torchshim.ddp.recording.stacks import Frame

_MAX_BYTES = 1 << 22
_THREAD = re.compile(r"^(Current thread|Thread) 0x.*((?:\n(?!\S).*)*)", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d{1,9}) in (.*\S)')
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")


def read_stack_dump(path: Path, history: History) -> None:
    """The file is empty unless the process was sent SIGTERM, or never released the GIL."""
    if not path.is_file():
        return
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = _ESCAPE.sub(lambda code: chr(int(code[1][1:], 16)), file.read(_MAX_BYTES))
    for kind, lines in _THREAD.findall(text):
        stack = [Frame(file, int(line), name) for file, line, name in _FRAME.findall(lines)]
        if any(frame.file.endswith("/recording/watchdog.py") for frame in stack):
            history.was_frozen |= kind == "Current thread"
            history.was_signalled |= kind != "Current thread"
        history.signal_stack = stack  # the main thread comes last
