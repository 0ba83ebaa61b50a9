"""Threads' stacks, as lists of `[file, line, function]` with the innermost call first."""

from __future__ import annotations

import enum
import functools
import gc
import re
import sys
import threading
import traceback
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import NamedTuple

from torchshim._common.stack_frames import package_prefix

_MAX_DEPTH = 100
_MACHINERY = re.compile(
    r"^<|/torchshim/(ddp|cli|data|_native|_workarounds|__main__)\b|-packages/torch(shim)?/"
    r"|/bin/(torchshim|torchrun|accelerate|deepspeed|pytest)$|/torchinductor_[^/]*/"
    r"|/lib(64)?/python[\d.]+t?/(?!(site|dist)-packages/)"
)
_INSTALLED = re.compile(r"/(site|dist)-packages/")


class Origin(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()  # an installed package, such as Lightning
    MACHINERY = enum.auto()  # Python, torch, torchshim and generated code


@functools.lru_cache(maxsize=4096)
def origin_of(file: str) -> Origin:
    """Goes by the path, because a record is often read on another machine."""
    if _MACHINERY.search(file) or file.startswith(_own_prefixes()):
        return Origin.MACHINERY
    return Origin.LIBRARY if _INSTALLED.search(file) else Origin.USER


@functools.cache
def _own_prefixes() -> tuple[str, ...]:
    """For a torch or a torchshim that is installed from its source folder."""
    return package_prefix("torch"), package_prefix("torchshim")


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
    # A framework's stack can be so deep that the user's script comes after the limit.
    return found[:_MAX_DEPTH] + users_frames(found[_MAX_DEPTH:])[:2]


def _current_frames() -> dict[int, FrameType]:
    """Before Python 3.12, a collection that starts inside this call can deadlock the process."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def frame_of(thread: int) -> FrameType | None:
    return _current_frames().get(thread)


def stack_of_thread(thread: int) -> list[Frame]:
    frame = frame_of(thread)
    return _frames(traceback.walk_stack(frame)) if frame is not None else []


def stack_of_error(error: BaseException) -> list[Frame]:
    return _frames(reversed(list(traceback.walk_tb(error.__traceback__))))


def all_stacks() -> dict[str, list[Frame]]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return {
        f"{names.get(thread, 'thread')} ({thread})": stack_of_thread(thread)
        for thread in list(_current_frames())
    }


def users_frames(stack: Iterable[Frame]) -> list[Frame]:
    return [frame for frame in stack if origin_of(frame.file) is Origin.USER]


def telling_frames(stack: Sequence[Frame]) -> list[Frame]:
    """The innermost call outside torch and Python, and the innermost two of the user's own."""
    outside = [f for f in stack if origin_of(f.file) is not Origin.MACHINERY] or stack[:1]
    return list(dict.fromkeys([*outside[:1], *users_frames(outside)[:2]]))


def described(frames: Sequence[Frame]) -> str:
    """The user's own frames come first, and then the library's that they led to."""
    own = users_frames(frames)
    text = ", called from ".join(map(str, own or frames))
    if own and frames[0] != own[0]:
        package = _INSTALLED.split(frames[0].file)[-1]
        text += f" (inside {frames[0].function} of {package})"
    return text
