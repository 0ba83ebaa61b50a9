"""Skimming a long file of format 1, where a line differs from the last only in its timings."""

from __future__ import annotations

import re

from torchshim.ddp.reading.history import Skimmed
from torchshim.ddp.reading.recordings import Rows
from torchshim.ddp.recording.record_format import SAMPLE_KEYS, TIMING_KEYS
from torchshim.ddp.snapshot import Snapshot

_CHANGING = set(SAMPLE_KEYS) - {"unused_parameter_size"}
_INTEGER = re.compile(r'"(\w+)": ?(\d+)(?=[,}])')


class Repeats:
    """The lines that are like one that was read in full."""

    def __init__(self, line: str, like: Snapshot) -> None:
        self.latest: tuple[int, str] | None = None
        self._like = like
        self._keys: list[str] = []
        self._rows = Rows(len(TIMING_KEYS))
        self._prefix, pattern, position = "", "", 0
        for found in _INTEGER.finditer(line):
            if found[1] in _CHANGING:
                if position:
                    pattern += re.escape(line[position : found.start(2)])
                else:
                    self._prefix = line[: found.start(2)]
                pattern += "([0-9]{1,19})" if found[1] in TIMING_KEYS else "[0-9]{1,19}"
                self._keys += [found[1]] * (found[1] in TIMING_KEYS)
                position = found.end()
        self._match = re.compile(pattern + re.escape(line[position:])).fullmatch
        self._offset = len(self._prefix)

    @property
    def is_usable(self) -> bool:
        return sorted(self._keys) == sorted(TIMING_KEYS)

    def take(self, number: int, line: str) -> bool:
        if not line.startswith(self._prefix) or not (found := self._match(line, self._offset)):
            return False
        self._rows.texts.append(",".join(found.groups()))
        self._rows.lines.append(number)
        self.latest = number, line
        return True

    def drain(self) -> Skimmed:
        rows, self._rows, self.latest = self._rows, Rows(len(TIMING_KEYS)), None
        return Skimmed(self._like, rows.table()[:, list(map(self._keys.index, TIMING_KEYS))])
