"""Appending to one rank's JSON Lines file, in a way that never stops training."""

from __future__ import annotations

import errno
import json
import os
import sys
import warnings
from pathlib import Path
from typing import Any

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

FORMAT_VERSION = 1
AFTER_CUT = "after_cut_line"
"""Marks the line after one that a killed process left unfinished."""


class RecordFile:
    """Each line is a single unbuffered write, so it is readable at once and survives a kill."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._failed = False

    def append(self, record: dict[str, Any]) -> None:
        if self._failed:
            return
        try:
            prefix = ""
            if self._descriptor is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._descriptor = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
                size = os.fstat(self._descriptor).st_size
                if size and os.pread(self._descriptor, 1, size - 1) != b"\n":
                    prefix, record = "\n", {**record, AFTER_CUT: True}
            text = json.dumps({"version": FORMAT_VERSION, **record}, separators=(",", ":"))
            line = f"{prefix}{text}\n".encode()
            while line:
                line = line[os.write(self._descriptor, line) :]
        except OSError as error:
            if error.errno not in _DISK_FULL and self._descriptor is None:
                raise  # a wrong folder is better found now than after the job
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self._failed = True
        message = (
            f"torchshim stopped recording to {self._path} ({error.strerror}); training goes on"
        )
        try:
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        except RuntimeWarning:
            print(message, file=sys.stderr)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        try:
            if descriptor is not None:
                os.close(descriptor)
        except OSError as error:  # a network file system reports a full disk this late
            if not self._failed:
                self._give_up(error)
