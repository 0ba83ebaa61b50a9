"""Gives the decompiler the stack that its deepest input needs, however deep its caller is."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

from torchshim.migrate.decompile.ir import NotDecompilable

MAX_NESTING = 150
_FRAMES = 10 * MAX_NESTING
_lock = threading.Lock()


def _add_frames(count: int) -> None:
    with _lock:
        sys.setrecursionlimit(sys.getrecursionlimit() + count)


@contextlib.contextmanager
def room_to_recurse() -> Iterator[None]:
    _add_frames(_FRAMES)
    try:
        yield
    except RecursionError:
        problem = "its modules or calls are nested too deeply for Python's recursion limit"
        raise NotDecompilable(f"cannot decompile the model: {problem}") from None
    finally:
        _add_frames(-_FRAMES)
