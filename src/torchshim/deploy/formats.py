"""The formats that `export` writes, by the suffix of the file."""

from __future__ import annotations

import enum
import importlib.util
import pathlib

_ONNX_PACKAGES = ("onnx", "onnxruntime", "onnxscript")


class Format(enum.Enum):
    """Each value is the runtime in which a file is checked."""

    PROGRAM = "torch.export.load"
    COMPILED = "AOTInductor"
    ONNX = "ONNX Runtime"
    TORCHSCRIPT = "libtorch"


_BY_SUFFIX = {
    ".pt2": Format.PROGRAM,
    ".onnx": Format.ONNX,
    **dict.fromkeys((".pt", ".ts", ".jit"), Format.TORCHSCRIPT),
}


class MissingExtra(ImportError, ValueError):
    pass


def format_of(out: pathlib.Path, compile: bool) -> Format:
    """The format for the file's suffix. Raises early if it is unknown or a package is missing."""
    found = _BY_SUFFIX.get(out.suffix.lower())
    if found is None:
        raise ValueError(
            f"cannot tell what to write to {out}: end its name in .pt2 for an exported program, "
            ".onnx for ONNX, or .pt, .ts or .jit for TorchScript"
        )
    if compile and found is not Format.PROGRAM:
        raise ValueError(f"only a .pt2 file can be compiled, and {out} is none")
    needed = _ONNX_PACKAGES if found is Format.ONNX else ()
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise MissingExtra(
            f"writing ONNX needs {', '.join(missing)}: install the extra, as with "
            "pip install 'torchshim[onnx]'"
        )
    return Format.COMPILED if compile else found
