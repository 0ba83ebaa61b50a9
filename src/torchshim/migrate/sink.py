"""The file object that is given to torch's archive writer."""

from __future__ import annotations

import io
from typing import Any, BinaryIO


class Sink(io.RawIOBase):
    """Holds back a write error until `raise_failure`, as it would make torch's writer abort."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._failures: list[BaseException] = []

    def write(self, data: Any) -> int:
        if not self._failures:
            try:
                self._file.write(data)
            except BaseException as error:
                self._failures.append(error)
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        """Torch rewinds the file at the end, which a pipe could not do."""
        return 0

    def raise_failure(self) -> None:
        """Raises the held error and forgets it, or its traceback would keep the model alive."""
        if self._failures:
            raise self._failures.pop()
