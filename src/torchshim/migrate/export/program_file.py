"""Writes a program as a `.pt2` file, without holding the file in memory."""

from __future__ import annotations

from typing import Any, BinaryIO

import torch

from torchshim.migrate.export.internals import serializer
from torchshim.migrate.export.refusal import TOO_DEEP, refusal
from torchshim.migrate.sink import Sink


def save(
    program: torch.export.ExportedProgram, file: BinaryIO, extra_files: dict[str, str]
) -> None:
    if any(isinstance(each, str) for each in program.graph.output_node().args[0]):
        raise refusal("its result has a string, and torch cannot load a .pt2 file that gives one")
    sink: Any = Sink(file)
    try:
        with serializer.saving_without_copies():
            torch.export.save(program, sink, extra_files=extra_files)
    except RecursionError:
        raise refusal(TOO_DEEP) from None
    except Exception as error:
        raise refusal(f"torch.export.save refused it: {str(error).strip()[:300]}") from error
    sink.raise_failure()
