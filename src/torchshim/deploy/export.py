"""`torchshim.export`, which imports torch only when it is called."""

from __future__ import annotations

import errno
import os
import pathlib
from collections.abc import Mapping
from typing import Any

from torchshim._common.argument_checks import flag
from torchshim._common.atomic_files import Path
from torchshim._common.out_of_memory import reporting_out_of_memory
from torchshim.deploy.formats import format_of
from torchshim.tracing.arguments import Arguments


def require_place(out: pathlib.Path, source: object) -> None:
    """Raises if `out` cannot be written, or if writing it would destroy the source."""
    if not out.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "no such folder", str(out.parent))
    if out.is_dir():
        raise IsADirectoryError(errno.EISDIR, "it is a folder", str(out))
    if isinstance(source, (str, os.PathLike)) and out.exists():
        for path in pathlib.Path(source), pathlib.Path(source, "weights.pt"):
            if path.exists() and out.samefile(path):
                raise ValueError(f"{out} is the model itself: name another file to write")


@reporting_out_of_memory("exporting the model")
def export(
    source: object,
    out: Path,
    example_inputs: object = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    method: str = "forward",
    dynamic_shapes: Any = None,
    compile: bool = False,
) -> list[str]:
    """Writes a Module, an archive or a decompiled folder in the format that `out`'s suffix names.

    `.pt2` is an exported program or, with `compile`, an AOTInductor package. `.onnx` is an ONNX
    model. `.pt`, `.ts` and `.jit` are TorchScript, which needs no example. Nothing is written
    unless the file gives the source's results in its own runtime. Returns notes on what the file
    leaves out or does otherwise. If the model cannot be exported, the error is both a TorchError
    and a ValueError.
    """
    path = pathlib.Path(out)
    kind = format_of(path, flag("compile", compile))
    require_place(path, source)
    has_example = example_inputs is not None or example_kwargs is not None
    example = Arguments.of(example_inputs, example_kwargs) if has_example else None

    from torchshim.deploy.pipeline import quietly, write_checked
    from torchshim.deploy.sources import open_source

    with quietly():
        return write_checked(open_source(source), path, kind, example, method, dynamic_shapes).notes
