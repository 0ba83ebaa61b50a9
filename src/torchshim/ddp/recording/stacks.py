"""Where threads stand, as lists of `[file, line, function]` with the innermost call first."""

from __future__ import annotations

import re
import sys
import threading
import traceback
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import NamedTuple

_MAX_DEPTH = 100
# By their paths, because a record is often read on another machine.
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_MACHINERY = re.compile(
    r"^<|/torchshim/(ddp|cli|data|_native|__main__)\b|-packages/torch/|/bin/torchshim$"
    r"|/lib(64)?/python[\d.]+t?/(?!(site|dist)-packages/)"
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


def _frames(walk: Iterable[tuple[FrameType, int]]) -> list[Frame]:
    found = [
        Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in walk
    ]
    return found[:_MAX_DEPTH]


def stack_of_thread(thread: int) -> list[Frame]:
    frame = sys._current_frames().get(thread)
    return _frames(traceback.walk_stack(frame)) if frame is not None else []


def stack_of_error(error: BaseException) -> list[Frame]:
    return _frames(reversed(list(traceback.walk_tb(error.__traceback__))))


def all_stacks() -> dict[str, list[Frame]]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return {
        f"{names.get(thread, 'thread')} ({thread})": stack_of_thread(thread)
        for thread in sys._current_frames()
    }


def telling_frames(stack: Sequence[Frame]) -> list[Frame]:
    """The innermost call outside torch and Python, and the innermost two of the user's own."""
    outside = [frame for frame in stack if not _MACHINERY.search(frame.file)] or stack[:1]
    own = [frame for frame in outside if not _INSTALLED.search(frame.file)]
    return list(dict.fromkeys([*outside[:1], *own[:2]]))


def described(frames: Sequence[Frame]) -> str:
    return ", called from ".join(map(str, frames))
