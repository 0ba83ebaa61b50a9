"""Keeping the recorder's own failures away from the job."""

from __future__ import annotations

import functools
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torchshim._common.torch_internals import hidden_from_dynamo

Function = TypeVar("Function", bound=Callable[..., Any])

handlers: list[Callable[[Exception], None]] = []
"""Callbacks that stop a recording. They are called on any thread, and must not wait."""


def warn(message: str) -> None:
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    except RuntimeWarning:  # the job has turned warnings into errors
        print(message, file=sys.stderr)


def guarded(function: Function) -> Function:
    """Decorates recorder code that the job calls: an exception stops recording and returns None.

    `torch.compile` leaves it and its callees alone.
    """

    @functools.wraps(function)
    def run_guarded(*args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            reraise_if_the_jobs(error)
            for handler in list(handlers):
                handler(error)
            return None

    return cast(Function, hidden_from_dynamo(run_guarded))


def reraise_if_the_jobs(error: Exception) -> None:
    """Re-raises an error from the job's signal handler, which may run inside recorder code."""
    ran = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    for handler in map(signal.getsignal, signal.valid_signals()):
        function = getattr(handler, "func", handler)
        if getattr(function, "__code__", getattr(type(function).__call__, "__code__", None)) in ran:
            raise error
