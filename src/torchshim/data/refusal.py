"""Why a dataset is not native, in the words of `DataLoader.explain`."""

from __future__ import annotations

import linecache
from typing import Any, NamedTuple

from torchshim._common.text import one_line

AHEAD_OF_TIME = "Do that once for all rows in __init__, or on each batch in the loader's transform."
_MAX_QUOTED = 70


class Line(NamedTuple):
    file: str
    number: int


def line_of(function: Any) -> Line | None:
    """Where a function, or the `__call__` of an object, is defined."""
    for candidate in (function, type(function).__call__):
        if hasattr(code := getattr(candidate, "__code__", None), "co_filename"):
            return Line(code.co_filename, code.co_firstlineno)  # type: ignore[union-attr]
    return None


def name_of(value: Any) -> str:
    """The name of a function or class, or else that of an object's class."""
    name = getattr(value, "__name__", None) if callable(value) else None
    return name if isinstance(name, str) else vars(type(value)).get("noun", type(value).__name__)


class NotNative(Exception):
    """`cause` is a clause, such as "it branches on the row", and `advice` a sentence."""

    def __init__(self, cause: str, advice: str = AHEAD_OF_TIME, line: Line | None = None) -> None:
        super().__init__(cause)
        self.cause, self.advice, self.line = cause, advice, line

    def __str__(self) -> str:
        place = ""
        if self.line is not None:
            text = linecache.getline(*self.line).strip()
            text = text if len(text) <= _MAX_QUOTED else f"{text[:_MAX_QUOTED]}..."
            place = f" because of {self.line.file}:{self.line.number}" + f" (`{text}`)" * bool(text)
        return one_line(f"Not native{place}: {self.cause}. {self.advice}")
