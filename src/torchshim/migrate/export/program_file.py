"""Writes a program as a `.pt2` file, without holding the file in memory."""

from __future__ import annotations

import io
from typing import Any, BinaryIO

import torch

from torchshim import _torch
from torchshim.migrate.export.refusal import TOO_DEEP, refusal


class _Sink(io.RawIOBase):
    """Keeps a failure for later, because torch's writer aborts the process if a write fails."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: BaseException | None = None

    def write(self, data: Any) -> int:
        if self.error is None:
            try:
                self._file.write(data)
            except BaseException as error:
                self.error = error
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        """Torch rewinds the file at the end, which a pipe could not do."""
        return 0


def save(
    program: torch.export.ExportedProgram, file: BinaryIO, extra_files: dict[str, str]
) -> None:
    sink: Any = _Sink(file)
    try:
        with _torch.saving_without_copies():
            torch.export.save(program, sink, extra_files=extra_files)
    except RecursionError:
        raise refusal(TOO_DEEP) from None
    except Exception as error:
        raise refusal(f"torch.export.save refused it: {str(error).strip()[:300]}") from error
    if sink.error is not None:
        raise sink.error
