"""One-line errors for a file that cannot be loaded: what the file is, and what to do."""

from __future__ import annotations

import contextlib
import re
import zipfile
from collections.abc import Iterator

from torchshim._common.text import one_line, printable
from torchshim._formats import kinds
from torchshim._formats.kinds import FETCH_AGAIN, Kind
from torchshim._formats.packages import Package
from torchshim._formats.zips import ZIP_ERRORS, read_record, records_of
from torchshim.errors import TorchError
from torchshim.jit.old_archives import explain_old_archive, place_in

_PACKED_CLASS = re.compile(rb"c__torch__\.torch\.classes\.\w+\n\w*PackedParams")
_CHUNK_BYTES = 1 << 18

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


@contextlib.contextmanager
def reporting_damage(name: str) -> Iterator[None]:
    try:
        yield
    except BadArchive:
        raise
    except ZIP_ERRORS as error:
        raise BadArchive(name, f"is damaged ({one_line(str(error))}): {FETCH_AGAIN}") from None


def module_in_package(index: zipfile.ZipFile, name: str, member: str | None) -> tuple[str, bytes]:
    """The path and bytes of the module `member`. With None, the package must hold exactly one."""
    package = Package(index)
    with reporting_damage(name):
        modules = package.modules()
        if member is None and len(modules) == 1:
            [member] = modules
        if member in modules:
            return member, package.archive_of(member)
        calls = [f"load_pickle{arguments!r}" for arguments in package.pickles()]
    if not modules:
        how = f"`torch.package.PackageImporter(FILE).{'` or `.'.join(calls)}`"
        remedy = f"read it with {how if calls else kinds.OPEN_PACKAGE}, which runs its Python"
        raise BadArchive(name, printable(f"is a torch.package file without TorchScript: {remedy}"))
    choices = ", ".join(f"{name}/{path} ({cls})" for path, cls in modules.items())
    problem = f"{len(modules)} TorchScript modules" if member is None else f"no module {member}"
    pickled = f"; torch.package's own {' or '.join(calls)} runs its Python" if calls else ""
    raise BadArchive(
        name, printable(f"is a torch.package file with {problem}: pass one of {choices}{pickled}")
    )


def check_archive(kind: Kind, archive: zipfile.ZipFile | None, name: str) -> zipfile.ZipFile:
    """Takes what `recognise` found. Gives a TorchScript archive's index, or raises BadArchive."""
    if kind is not Kind.TORCHSCRIPT or archive is None:
        raise BadArchive(name, f"{kind.value}: {_REMEDIES[kind]}")
    # libtorch skips the checksums. Damaged code can crash it, and damaged weights go unnoticed.
    with reporting_damage(name):
        for entry in records_of(archive).values():
            if entry.CRC != 0:  # torch can be told to write no checksums
                with archive.open(entry) as record:
                    while record.read(_CHUNK_BYTES):
                        pass
    return archive


def refuse_packed_weights(archive: zipfile.ZipFile, name: str, device: str) -> None:
    """Libtorch would move a quantized layer's weight to the device, and crash as it packs it."""
    records = records_of(archive)
    for record in records.keys() & {"data.pkl", "constants.pkl"}:
        with reporting_damage(name):
            if _PACKED_CLASS.search(read_record(archive, records[record])):
                raise BadArchive(
                    name,
                    f"was asked onto {device}, but its quantized layers run only on the CPU: "
                    "load it with device='cpu' (--device cpu)",
                )


def explain_load_failure(message: str, device: object) -> str:
    """Turns libtorch's message about a well-formed archive into a cause and a remedy."""
    missing = re.search(
        r"Unknown builtin op: ([\w:]+)|Unknown type name '__torch__\.torch\.classes\.([\w.]+)'",
        message,
    )
    if explanation := explain_old_archive(missing[1] or missing[2] if missing else "", message):
        return explanation
    if missing and (missing[1] or "").startswith(("aten::", "prim::")):
        return (
            f"needs the operator {missing[1]}{place_in(message)}, which this torch lacks: upgrade "
            "torch or, if an older one wrote it, save the model there again without that call"
        )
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
