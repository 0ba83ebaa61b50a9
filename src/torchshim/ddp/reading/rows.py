"""The lines of a recording that hold only numbers, which are most of a file."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchshim.ddp.reading.checks import Damage

Table = np.ndarray[Any, Any]


def _whole_numbers(texts: list[str]) -> Table | None:
    # NumPy would skip an empty text, and before version 2.3 would cut a float to an integer.
    joined = "".join(texts)
    if not all(texts) or any(mark in joined for mark in ".eEnN"):
        return None
    try:
        return np.loadtxt(texts, np.int64, delimiter=",", comments=None, ndmin=2)
    except ValueError:
        return None


class Rows:
    """Lists of numbers, kept as text until they can be parsed all at once."""

    def __init__(self, width: int = 0) -> None:
        self.texts: list[str] = []
        self.lines: list[int] = []
        self._width = width

    def _parsed(self, texts: list[str]) -> Table | None:
        table = _whole_numbers(texts)
        return table if table is not None and table.shape == (len(texts), self._width) else None

    def table(self) -> Table:
        if not self.texts:
            return np.zeros((0, self._width), np.int64)
        if (table := self._parsed(self.texts)) is None:
            rows = zip(self.lines, self.texts, strict=True)
            line = next(line for line, text in rows if self._parsed([text]) is None)
            raise Damage(line, f"this row must hold {self._width} whole numbers")
        return table

    def joined(self) -> tuple[Table, Table]:
        """For lists of any length: all their numbers in one array, and each list's length."""
        lengths = np.array([text.count(",") + 1 for text in self.texts], np.int64)
        if (numbers := _whole_numbers([",".join(self.texts)])) is None:
            rows = zip(self.lines, self.texts, strict=True)
            line = next(line for line, text in rows if _whole_numbers([text]) is None)
            raise Damage(line, "this row must hold whole numbers")
        return numbers[0], lengths

    def require(self, is_right: Any, problem: str) -> None:
        if not is_right.all():
            raise Damage(self.lines[int(is_right.argmin())], problem)
