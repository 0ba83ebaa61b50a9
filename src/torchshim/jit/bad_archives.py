"""Saying in one line what a file is instead of a TorchScript archive, and what to do."""

from __future__ import annotations

import re
import zipfile
import zlib
from typing import IO

from torchshim._text import one_line, printable
from torchshim.errors import TorchError

_STATE_DICT = (
    "is a torch.save file, such as a state dict, and holds no TorchScript code: "
    "build the model in Python and read the file with torch.load"
)
_DAMAGED = "copy or download it again"
_SIGNATURES = [
    (rb"\Z", f"is empty: {_DAMAGED}"),
    (
        rb"(\xef\xbb\xbf)?version https://git-lfs",
        "is a Git LFS pointer, not the model: run `git lfs pull` to fetch it",
    ),
    (
        rb".{5}\0\0\0\{\s*\"",
        "is a safetensors file, which holds weights but no code: "
        "build the model in Python and read the file with safetensors.torch.load_file",
    ),
    (
        rb"P(K(\x03\x04|\x03?\Z)|\Z)",
        f"is cut off or damaged, as its zip index is missing: {_DAMAGED}",
    ),
    (rb"\x80[\x02-\x05]", _STATE_DICT),
    (rb"\x1f\x8b", "is compressed with gzip: unpack it first"),
    (rb".{4}PTMF", "is a mobile flatbuffer: save the module again as an ordinary archive"),
    (rb"(?i)\s*<(!doctype|html)", "is a web page, not the model: download the raw file"),
    (rb"\x08[\x01-\x10][\x12:]", "looks like an ONNX model: open it with onnxruntime"),
]


class BadArchive(TorchError, ValueError):
    def __init__(self, name: str, problem: str = "") -> None:
        super().__init__(f"{printable(name)} {problem}".rstrip())


def _problem_with_contents(archive: zipfile.ZipFile) -> str | None:
    records = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "constants.pkl" not in records or "data.pkl" not in records:
        names = archive.namelist()
        if "archive_format" in records or any("serialized_exported_program" in n for n in names):
            return (
                "is a torch.export program (.pt2), not TorchScript: read it with torch.export.load"
            )
        if "data.pkl" in records:
            return _STATE_DICT
        if "model.json" in records:
            return "is an archive from before torch 1.3: load it with torch 1.x and save it again"
        return "is a zip file, but not a TorchScript archive: unpack it and load the model inside"
    # libtorch skips the checksums, and damaged code or pickles can crash it.
    for record, entry in records.items():
        if not record.startswith(("data/", "constants/")) and entry.CRC != 0:
            archive.read(entry)
    return None


def check_archive(file: IO[bytes], name: str) -> zipfile.ZipFile:
    """Opens a TorchScript archive's zip index, or raises BadArchive."""
    head = file.read(64)
    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        known = (text for pattern, text in _SIGNATURES if re.match(pattern, head, re.DOTALL))
        unknown = "is not a TorchScript archive: pass a file from torch.jit.save or Module.save"
        raise BadArchive(name, next(known, unknown)) from None
    try:
        problem = _problem_with_contents(archive)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        problem = f"is damaged ({one_line(str(error))}): {_DAMAGED}"
    if problem:
        raise BadArchive(name, problem)
    return archive


def explain_load_failure(message: str, device: object) -> str:
    """Turns libtorch's message about a well-formed archive into a cause and a remedy."""
    missing = re.search(
        r"Unknown builtin op: ([\w:]+)|Unknown type name '__torch__\.torch\.classes\.([\w.]+)'",
        message,
    )
    if missing and (missing[1] or "").startswith(("aten::", "prim::")):
        return f"needs the operator {missing[1]}, which this torch lacks: upgrade torch"
    if missing:
        what = f"operator {missing[1]}" if missing[1] else f"class {missing[2]}"
        # A package nearly always registers under its own name.
        namespace = re.split(r"::|\.", missing[1] or missing[2])[0]
        return (
            f"needs the custom {printable(what)}: import the package that registers it "
            f"(probably --import {printable(namespace)}), "
            "or call torch.ops.load_library, before loading"
        )
    if re.search(r"\b(CUDA|cuda|NVIDIA|MPS|XPU)\b|libcuda", message):
        where = (
            f"was asked onto {device}" if device is not None else "holds CUDA or other GPU tensors"
        )
        remedy = "load it with device='cpu' (--device cpu)"
        return f"{where}, and this machine or torch has no such device: {remedy}"
    if "maximum supported version" in message:
        return "was saved by a newer torch than this one: upgrade torch"
    cause = one_line(message.split("\n\n")[0])[:300]
    return f"cannot be loaded by libtorch ({cause}): if it is damaged, {_DAMAGED}"
