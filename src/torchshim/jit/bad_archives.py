"""Saying in one line what a file is instead of a TorchScript archive, and what to do."""

from __future__ import annotations

import re
import zipfile
from typing import IO

from torchshim._formats import kinds
from torchshim._formats.kinds import FETCH_AGAIN, Kind
from torchshim._formats.recognising import recognise
from torchshim._formats.zips import ZIP_ERRORS, is_tensor_data, records_of
from torchshim._text import one_line, printable
from torchshim.errors import TorchError

_REMEDIES = {
    Kind.OLD_TORCHSCRIPT: kinds.SAVE_WITH_OLD_TORCH,
    Kind.FLATBUFFER: kinds.CONVERT_FLATBUFFER,
    Kind.CHECKPOINT: "build the model in Python and read the file with torch.load",
    Kind.PACKAGE: f"read it with {kinds.OPEN_PACKAGE}",
    Kind.PT2: "read it with torch.export.load",
    Kind.ONNX: "open it with onnxruntime",
    Kind.SAFETENSORS: (
        "build the model in Python and read the file with safetensors.torch.load_file"
    ),
    Kind.LFS_POINTER: kinds.FETCH_FROM_LFS,
    **dict.fromkeys([Kind.EMPTY, Kind.CUT_ZIP, Kind.INCOMPLETE, Kind.REZIPPED], FETCH_AGAIN),
    **dict.fromkeys([Kind.ZIP, Kind.TAR], "unpack it and load the model inside"),
    **dict.fromkeys([Kind.GZIP, Kind.BZIP2, Kind.XZ], "unpack it first"),
    Kind.PICKLE: "read it with pickle.load",
    Kind.WEB_PAGE: "download the raw file",
    Kind.UNKNOWN: "pass a file from torch.jit.save or Module.save",
}


class BadArchive(TorchError, ValueError):
    def __init__(self, name: str, problem: str = "") -> None:
        super().__init__(f"{printable(name)} {problem}".rstrip())


def check_archive(file: IO[bytes], name: str) -> zipfile.ZipFile:
    """Opens a TorchScript archive's zip index, or raises BadArchive."""
    kind, archive = recognise(file)
    if kind is not Kind.TORCHSCRIPT or archive is None:
        raise BadArchive(name, f"{kind.value}: {_REMEDIES[kind]}")
    # libtorch skips the checksums, and damaged code or pickles can crash it.
    try:
        for record, entry in records_of(archive).items():
            if not is_tensor_data(record) and entry.CRC != 0:
                archive.read(entry)
    except ZIP_ERRORS as error:
        raise BadArchive(name, f"is damaged ({one_line(str(error))}): {FETCH_AGAIN}") from None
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
    return f"cannot be loaded by libtorch ({cause}): if it is damaged, {FETCH_AGAIN}"
