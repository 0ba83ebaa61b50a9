"""An open file that several threads write to without a lock."""

from __future__ import annotations

import os
from collections.abc import Callable


class Descriptor:
    """Closes the file when the last reference goes, so never while a thread is writing to it.

    A lock could deadlock, since a signal's handler may end the recording in the midst of a write.
    """

    def __init__(self, number: int, on_failure: Callable[[OSError], None]) -> None:
        self.number, self._on_failure, self._close = number, on_failure, os.close

    def __del__(self) -> None:
        try:
            self._close(self.number)
        except OSError as error:  # a network file system reports a full disk this late
            self._on_failure(error)
