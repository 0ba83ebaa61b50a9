"""The Python side of csrc/workarounds/private_generator.cpp, which gives the reason."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from torchshim._native.library import lib, take_typed
from torchshim._native.request import Opaque, Request

T = TypeVar("T")


def call_with_private_generator(function: Callable[[], T], seed: int) -> tuple[T, bool]:
    """Calls `function` with a new CPU generator. Returns its result, and whether it drew any."""
    return take_typed(lib.ts_call_with_private_generator(Request(Opaque(function)), seed))
