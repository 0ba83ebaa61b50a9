"""The files inside zip, tar and compressed files, and inside pickles."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import struct
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from typing import IO

from torchshim._formats.detection import HEAD_SIZE, kind_of_head
from torchshim._formats.kinds import Kind
from torchshim.migrate.audit.contents import Contents, Damaged
from torchshim.migrate.audit.limits import Budget, open_member, size_of, window
from torchshim.migrate.audit.pickles import Pickled

Member = tuple[str, IO[bytes]]
"""A name, which may be empty, and the content."""

DECOMPRESSORS: dict[Kind, Callable[[IO[bytes]], io.BufferedIOBase]] = {
    Kind.GZIP: gzip.open,
    Kind.BZIP2: bz2.open,
    Kind.XZ: lzma.open,
}
_TAR_CHECKPOINT = {"pickle", "storages", "tensors"}
_LOCAL_HEADER = struct.Struct("<26xHH")


def _may_hold_torchscript(head: bytes) -> bool:
    kinds = Kind.ZIP, Kind.TAR, Kind.FLATBUFFER, *DECOMPRESSORS
    return kind_of_head(head) in kinds and len(head) > len(b"PK\x03")


def zip_members(file: IO[bytes], archive: zipfile.ZipFile, budget: Budget) -> Iterator[Member]:
    budget.members.spend(len(archive.infolist()))
    for entry in archive.infolist():
        with open_member(archive, entry) as stream:
            if not _may_hold_torchscript(stream.read(HEAD_SIZE)):
                continue
        if entry.compress_type == zipfile.ZIP_STORED:
            file.seek(entry.header_offset)
            name_and_extra = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
            yield entry.filename, window(file, file.tell() + name_and_extra, entry.file_size)
        else:
            yield entry.filename, budget.unzip(archive, entry)


def tar_members(file: IO[bytes], contents: Contents, budget: Budget) -> Iterator[Member]:
    size, names = size_of(file), set()
    file.seek(0)
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for entry in archive:
            budget.members.spend(1)
            names.add(entry.name)
            if entry.isreg() and not entry.issparse():
                if entry.offset_data + entry.size > size:
                    raise Damaged("it is cut off")
                member = window(file, entry.offset_data, entry.size)
                if _may_hold_torchscript(member.read(HEAD_SIZE)):
                    yield entry.name, member
        # `tarfile` takes a bad header for the end of the file.
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise Damaged("it is cut off, or a header in it is garbled")
    if names >= _TAR_CHECKPOINT:  # the first format of torch.save
        contents.kind = Kind.CHECKPOINT


def decompressed(file: IO[bytes], kind: Kind, budget: Budget) -> Iterator[Member]:
    file.seek(0)
    with DECOMPRESSORS[kind](file) as stream:
        if _may_hold_torchscript(stream.read(HEAD_SIZE)):
            stream.seek(0)
            yield "", budget.unpack(stream)


def embedded_zips(file: IO[bytes], pickled: Pickled, budget: Budget) -> Iterator[Member]:
    """The zip files that a pickle holds as bytes, such as the result of `save_to_buffer()`."""
    for offset, size, is_text in pickled.zips:
        budget.members.spend(1)
        member = window(file, offset, size)
        if is_text:
            member = io.BytesIO(budget.unpack(member).getvalue().decode().encode("latin-1"))
        yield "", member
