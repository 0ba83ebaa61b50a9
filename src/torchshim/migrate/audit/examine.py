"""From a file to its contents, through every file inside it."""

from __future__ import annotations

import functools
import lzma
import os
import struct
import tarfile
from collections.abc import Iterator
from typing import IO

from torchshim._common.text import one_line
from torchshim._formats.detection import recognise
from torchshim._formats.kinds import Kind
from torchshim._formats.zips import ZIP_ERRORS
from torchshim.migrate.audit import containers, flat_files
from torchshim.migrate.audit.contents import Contents, Damaged
from torchshim.migrate.audit.flatbuffer import read_flatbuffer
from torchshim.migrate.audit.limits import MAX_NESTING, Budget, PastLimit, size_of, window
from torchshim.migrate.audit.shards import examine_shard, is_shard
from torchshim.migrate.audit.torch_zips import TorchZip

_DAMAGE = {
    Kind.EMPTY: "it is empty",
    Kind.CUT_ZIP: "it is cut off, or its zip index is garbled",
    Kind.INCOMPLETE: "torch began to write it, but records are missing",
    Kind.REZIPPED: "it was zipped again without the folder around its records",
}
_READ_ERRORS = (*ZIP_ERRORS, tarfile.TarError, lzma.LZMAError, struct.error, OverflowError)
_LONGEST_CAUSE = 200


def _read(file: IO[bytes], contents: Contents, budget: Budget) -> Iterator[containers.Member]:
    """Fills in the contents, and gives the files inside."""
    bounded = window(file, 0, size_of(file))
    kind, archive = recognise(bounded)
    contents.kind = kind
    if kind in _DAMAGE:
        raise Damaged(_DAMAGE[kind])
    budget.zip_entries.spend(len(archive.infolist()) if archive else 0)
    if archive and kind is Kind.ZIP:
        yield from containers.zip_members(bounded, archive, budget)
    elif archive:
        yield from TorchZip(archive, contents, budget).read(bounded)
    elif kind is Kind.CHECKPOINT:
        yield from flat_files.read_legacy_checkpoint(file, contents, budget)
    elif kind is Kind.TAR:
        yield from containers.tar_members(bounded, contents, budget)
    elif kind in containers.DECOMPRESSORS:
        yield from containers.decompressed(bounded, kind, budget)
    elif kind is Kind.FLATBUFFER:
        read_flatbuffer(file, contents, budget)
    elif kind is Kind.SAFETENSORS:
        flat_files.check_safetensors(bounded)
    elif kind is Kind.ONNX:
        flat_files.check_onnx(file)


def examine(file: IO[bytes], budget: Budget, depth: int = 0, name: str = "") -> Contents:
    """Examines a file and those inside it.

    Only a shard is identified by `name`, because its content looks like a damaged checkpoint.
    """
    if is_shard(name):
        return examine_shard(file, functools.partial(examine, budget=budget, depth=depth))
    contents = Contents()
    try:
        if depth > MAX_NESTING:
            raise PastLimit(f"more than {MAX_NESTING} levels of files inside files")
        for member_name, member in _read(file, contents, budget):
            # What a compressed file holds has that file's name, without the last suffix.
            is_compressed = contents.kind in containers.DECOMPRESSORS
            inner_name = os.path.splitext(name)[0] if is_compressed else member_name
            contents.add_member(
                member_name, inner := examine(member, budget, depth + 1, inner_name)
            )
            if inner.limit or inner.damage:
                break
    except PastLimit as limit:
        contents.limit = str(limit)
    except _READ_ERRORS as error:
        contents.damage = one_line(str(error)[:_LONGEST_CAUSE]).rstrip(".") or "it is cut off"
    return contents
