"""Cleaning up in a way that Ctrl-C cannot prevent."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import TracebackType
from typing import Any

from torchshim._native._bridge import call_then_clean_up

__all__ = ["UninterruptedExit", "call_then_clean_up"]

_Exit = Callable[[type[BaseException] | None, BaseException | None, TracebackType | None], None]


class UninterruptedExit:
    """An `__exit__` that calls the object's `_exit` and then, whatever happens, its `_abandon`.

    Ctrl-C can stop a Python `__exit__` before its first line. The `with` statement looks up this
    descriptor before it enters the block, and gets a C callable, which Ctrl-C cannot stop early.
    """

    def __get__(self, manager: Any, owner: type) -> _Exit:
        if manager is None:
            return self
        return functools.partial(call_then_clean_up, manager._abandon, manager._exit)

    def __call__(self, manager: Any, *exception: Any) -> None:
        """For `ExitStack`, which looks `__exit__` up on the class."""
        call_then_clean_up(manager._abandon, manager._exit, *exception)
