"""Reading and writing TorchScript archives, for `load` and `Module.save`."""

from __future__ import annotations

import collections
import contextlib
import io
import os
import pathlib
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

from torchshim._common.argument_checks import instance, wrong_type
from torchshim._common.atomic_files import Path, replacing
from torchshim._common.out_of_memory import is_out_of_memory, reporting_out_of_memory
from torchshim._formats.detection import recognise
from torchshim._formats.kinds import Kind
from torchshim._native.library import check, lib, take
from torchshim._native.request import Opaque, Request
from torchshim.errors import TorchError
from torchshim.jit.bad_archives import (
    BadArchive,
    check_archive,
    explain_load_failure,
    module_in_package,
    refuse_packed_weights,
)
from torchshim.jit.conversion import device_name
from torchshim.jit.objects import Object


def _is_path(target: object, method: str) -> bool:
    if isinstance(target, (str, os.PathLike)):
        return True
    if isinstance(target, io.TextIOBase) or not hasattr(target, method):
        raise wrong_type("the archive", "a path or a binary file", target)
    return False


@contextlib.contextmanager
def _opened(source: Any) -> Iterator[tuple[IO[bytes], int | bytes]]:
    """Yields a seekable file, and the descriptor or bytes from which libtorch can read it."""
    with contextlib.ExitStack() as stack:
        if _is_path(source, "read"):
            source = stack.enter_context(open(source, "rb"))
            if source.seekable():
                yield source, source.fileno()
                return
        copy = io.BytesIO()
        shutil.copyfileobj(source, copy)
        copy.seek(0)
        yield copy, copy.getvalue()


def _extra_files(archive: zipfile.ZipFile) -> dict[str, bytes]:
    paths = [entry.filename.split("/", 2) for entry in archive.infolist() if not entry.is_dir()]
    return {path[2]: archive.read("/".join(path)) for path in paths if path[1:-1] == ["extra"]}


def _split_at_package(path: str) -> tuple[str, str | None]:
    """Splits a path into a `torch.package` file and the module inside it, if it names one."""
    if not os.path.lexists(path):
        for parent in pathlib.PurePath(path).parents:
            if os.path.isfile(parent):
                with open(parent, "rb") as file:
                    if recognise(file)[0] is Kind.PACKAGE:
                        return str(parent), str(pathlib.PurePath(path).relative_to(parent))
    return path, None


class OpenArchive(NamedTuple):
    """A TorchScript archive that is not loaded yet. `member` is its path inside a package."""

    name: str
    file: IO[bytes]
    zip: zipfile.ZipFile
    source: int | bytes
    member: str | None = None

    def load(self, device: object = None) -> Any:
        """Gives a `Module`."""
        target = Request(name := device_name(device))
        if name is not None and name.partition(":")[0] != "cpu":
            refuse_packed_weights(self.zip, self.name, name)
        with reporting_out_of_memory(f"loading {self.name}"):
            try:
                module = take(lib.ts_archive_load(Request(self.source), target))
            except TorchError as error:
                if is_out_of_memory(error):
                    raise
                explained = BadArchive(self.name, explain_load_failure(str(error), device))
                explained.backtrace = error.backtrace
                raise explained from None
            module.extra_files.update(_extra_files(self.zip))
        return module


def archive_in_memory(name: str, data: bytes, member: str | None = None) -> OpenArchive:
    file = io.BytesIO(data)
    return OpenArchive(name, file, check_archive(*recognise(file), name), data, member)


@contextlib.contextmanager
def open_archive(path_or_file: Path | IO[bytes]) -> Iterator[OpenArchive]:
    """Opens an archive, or the one inside a `torch.package` file. Raises BadArchive."""
    is_path, member = _is_path(path_or_file, "read"), None
    if isinstance(path_or_file, (str, os.PathLike)):
        path_or_file, member = _split_at_package(os.fsdecode(path_or_file))
    name = str(path_or_file if is_path else getattr(path_or_file, "name", "the file object"))
    with contextlib.ExitStack() as stack:
        with reporting_out_of_memory(f"loading {name}"):
            file, source = stack.enter_context(_opened(path_or_file))
            kind, index = recognise(file)
            if kind is Kind.PACKAGE and index is not None:
                member, data = module_in_package(index, name, member)
                archive = archive_in_memory(f"{name}/{member}", data, member)
            else:
                archive = OpenArchive(name, file, check_archive(kind, index, name), source)
        with archive.zip:
            yield archive


def load(path_or_file: Path | IO[bytes], device: object = None) -> Any:
    """Gives a `Module`. Stored pickles name this function."""
    device_name(device)  # a wrong device is reported before the file is read
    with open_archive(path_or_file) as archive:
        return archive.load(device)


def _write(module: Object, sink: int | Opaque, extras: Request) -> None:
    if errno := check(lib.ts_archive_save(module._ptr, Request(sink), extras)):
        raise OSError(errno, os.strerror(errno))


def save(module: Object, target: Any, extra_files: Mapping[str, str | bytes]) -> None:
    for name, content in extra_files.items():
        if not instance("the name of an extra file", name, str) or "\0" in name:
            raise ValueError(f"{name!r} cannot name an extra file")
        if not isinstance(content, (str, bytes)):
            raise wrong_type(f"extra file {name!r}", "str or bytes", content)
    extras = Request(extra_files)
    if _is_path(target, "write"):
        with replacing(target) as file:
            _write(module, file.fileno(), extras)
        return
    # Collect the bytes first, so that nothing is written if the module cannot be saved.
    pieces: collections.deque[bytes] = collections.deque()
    _write(module, Opaque(pieces.append), extras)
    while pieces:
        shutil.copyfileobj(io.BytesIO(pieces.popleft()), target)
