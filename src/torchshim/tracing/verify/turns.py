"""Makes threads that verify one model take turns, since each restores the model's state."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Hashable, Set
from typing import TypeVar

from torchshim._common.uninterrupted_exit import call_then_clean_up

T = TypeVar("T")

_POLL_SECONDS = 0.005


class _Claim:
    def __init__(self, parts: Set[Hashable]) -> None:
        self.parts = parts
        self.process, self.thread = os.getpid(), threading.get_ident()

    def must_wait_for(self, other: _Claim) -> bool:
        is_rival = self.process == other.process and self.thread != other.thread
        return is_rival and not self.parts.isdisjoint(other.parts)


# In order of arrival. There is no lock, which Ctrl-C or a fork could leave held.
_claims: list[_Claim] = []


def call_in_turn(parts: Set[Hashable], function: Callable[[], T]) -> T:
    """Calls `function` once each thread that claimed one of `parts` earlier is done."""
    claim = _Claim(parts)

    def is_blocked() -> bool:
        earlier = itertools.takewhile(lambda other: other is not claim, _claims.copy())
        return any(map(claim.must_wait_for, earlier))

    def wait_and_call() -> T:
        _claims.append(claim)
        while is_blocked():
            time.sleep(_POLL_SECONDS)
        return function()

    def withdraw() -> None:
        with contextlib.suppress(ValueError):
            _claims.remove(claim)

    return call_then_clean_up(withdraw, wait_and_call)
