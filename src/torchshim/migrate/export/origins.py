"""The lines at which a tensor's values became numbers or sizes that `torch.export` cannot know."""

from __future__ import annotations

import itertools
import re

from torchshim import _torch
from torchshim.jit.source import SourceLocation

# How torch names the symbols for such ints and floats.
_UNKNOWN = re.compile(r"\b(?:u|zuf)\d+\b")


class Origins:
    def __init__(self) -> None:
        self._symbols = _torch.symbols_so_far()
        self._count = len(self._symbols)
        self._places: dict[str, SourceLocation | None] = {}

    def note(self, place: SourceLocation | None) -> None:
        """The symbols that are new were made at this place."""
        new = itertools.islice(reversed(self._symbols), len(self._symbols) - self._count)
        self._places |= dict.fromkeys(reversed([str(symbol) for symbol in new]), place)
        self._count = len(self._symbols)

    def behind(self, error: Exception) -> SourceLocation | None:
        """Where the earliest unknown number that an error speaks of was made."""
        named = set(_UNKNOWN.findall(str(error).strip().partition("\n")[0]))
        return next((at for name, at in self._places.items() if name in named and at), None)
