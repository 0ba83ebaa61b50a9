"""Telling the user's code from torch's and ours."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from types import FrameType


@functools.cache
def package_prefix(name: str) -> str:
    """What the file names of an installed package start with."""
    spec = importlib.util.find_spec(name)
    return os.path.dirname(spec.origin if spec and spec.origin else name) + os.sep


@functools.cache
def library_prefixes() -> tuple[str, ...]:
    import contextlib

    return (
        *map(package_prefix, ("torch", "torchshim", "numpy")),
        contextlib.__file__,
        functools.__file__,
    )


def first_frame_outside(frame: FrameType, prefixes: tuple[str, ...]) -> tuple[FrameType, int]:
    """Walks outwards past files that start with a prefix. Also returns how many it skipped."""
    skipped = 0
    while frame.f_back is not None and frame.f_code.co_filename.startswith(prefixes):
        frame = frame.f_back
        skipped += 1
    return frame, skipped


def user_stacklevel() -> int:
    """The `stacklevel` that makes the caller's warning point to the user's line."""
    return 1 + first_frame_outside(sys._getframe(1), library_prefixes())[1]
