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
"""Each ends something that records. They are called on any thread, and must not wait."""


def warn(message: str) -> None:
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    except RuntimeWarning:  # the job has turned warnings into errors
        print(message, file=sys.stderr)


def guarded(function: Function) -> Function:
    """For the code that the job calls. After an exception it gives None, and recording stops.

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
    """A signal's handler runs wherever the thread happens to be, and its errors are the job's."""
    ran = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    for handler in map(signal.getsignal, signal.valid_signals()):
        function = getattr(handler, "func", handler)
        if getattr(function, "__code__", getattr(type(function).__call__, "__code__", None)) in ran:
            raise error
