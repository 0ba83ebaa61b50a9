"""The `.distcp` files of `torch.distributed.checkpoint`.

Such a shard is a run of `torch.save` files, one for each item, and may end in a safetensors file.
The folder's `.metadata` is a pickle that says where each item lies.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Callable, Iterator
from typing import IO, Any

from torchshim._formats.detection import HEAD_SIZE, kind_of_head
from torchshim._formats.kinds import Kind
from torchshim.migrate.audit.contents import Contents, Damaged
from torchshim.migrate.audit.limits import MAX_INDEX_MIB, Budget, PastLimit, size_of, window
from torchshim.migrate.audit.pickles import Built, read_pickle

_END_RECORD, _END_RECORD_SIZE = b"PK\x05\x06", 22
_ZIP64_LOCATOR, _ZIP64_END_RECORD_SIZE = b"PK\x06\x07", 56
_ENDING = struct.Struct("<4s4xQ4x4s8xII2x")  # the locator, if there is one, and the end record
_BEFORE_SAFETENSORS = re.compile(rb"PK\x05\x06.{18}(?=.{4}\0\0\0\0\{\")", re.DOTALL)
_ZSTANDARD = b"\x28\xb5\x2f\xfd"
_CUT_OFF = "it is cut off, or the index of an item is garbled"


def is_shard(path: str) -> bool:
    """Goes by the name: under any other name, the file would be given to `torch.load` and fail."""
    return path.endswith(".distcp")


def is_shard_metadata(path: str) -> bool:
    return re.fullmatch(r"(__\d+)?\.metadata", os.path.basename(path)) is not None


def _entries(mapping: Any) -> list[tuple[Any, Any]]:
    items = mapping.items if isinstance(mapping, Built) else []
    return list(zip(items[::2], items[1::2], strict=False))


def _fields(instance: Any) -> dict[str, Any]:
    state = instance.state if isinstance(instance, Built) else None
    return {name: value for name, value in _entries(state) if isinstance(name, str)}


def _stated_sizes(path: str) -> dict[str, int] | None:
    """The least size of each shard that holds an item, or None if the file does not tell."""
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            fields = _fields(read_pickle(file, Budget().opcodes).root)
    except (OSError, ValueError, PastLimit):
        return None
    sizes: dict[str, int] = {}
    for _, item in _entries(fields.get("storage_data")):
        match _fields(item):
            case {"relative_path": str(name), "offset": int(offset), "length": int(length)}:
                sizes[name] = max(sizes.get(name, 0), offset + length)
    return sizes if "storage_data" in fields else None


def _size_of_zip_before(file: IO[bytes], end: int) -> int:
    """Reads the end records itself: `zipfile` may take an earlier item's for this one's."""
    ending = window(file, max(0, end - _ENDING.size), min(end, _ENDING.size)).read()
    if len(ending) < _ENDING.size:
        raise Damaged(_CUT_OFF)
    locator, zip64_offset, signature, index_size, index_offset = _ENDING.unpack(ending)
    if signature != _END_RECORD:
        raise Damaged(_CUT_OFF)
    if locator == _ZIP64_LOCATOR:
        return int(zip64_offset + _ZIP64_END_RECORD_SIZE + _ENDING.size)
    return int(index_offset + index_size + _END_RECORD_SIZE)


def _items(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """From the last to the first, because only the end of a zip file tells where it starts."""
    end = size_of(file)
    if window(file, max(0, end - _END_RECORD_SIZE), 4).read() != _END_RECORD:
        found = _BEFORE_SAFETENSORS.search(window(file, 0, MAX_INDEX_MIB * 2**20).read())
        if found is None:
            raise Damaged(_CUT_OFF)
        yield window(file, found.end(), end - found.end())
        end = found.end()
    while end:
        if (start := end - _size_of_zip_before(file, end)) < 0:
            raise Damaged(_CUT_OFF)
        yield window(file, start, end - start)
        end = start


def examine_shard(file: IO[bytes], examine_item: Callable[[IO[bytes]], Contents]) -> Contents:
    """Checks a shard's items. Only the metadata can reveal a cut that falls between two items."""
    file.seek(0)
    head, contents = file.read(HEAD_SIZE), Contents(Kind.CHECKPOINT)
    if head.startswith(_ZSTANDARD):
        return contents
    try:
        for item in _items(file) if kind_of_head(head) is Kind.ZIP else [file]:
            contents.add_member("", inner := examine_item(item))
            if inner.limit:
                break
            if inner.damage or inner.kind not in (Kind.CHECKPOINT, Kind.SAFETENSORS):
                raise Damaged(inner.damage or "an item in it is garbled")
    except PastLimit as limit:
        contents.limit = str(limit)
    except Damaged as damage:
        return Contents(Kind.CHECKPOINT, damage=str(damage))
    return contents


class Shards:
    """Reads each folder's metadata once."""

    def __init__(self) -> None:
        self._sizes: dict[str, dict[str, int] | None] = {}

    def _sizes_in(self, metadata: str) -> dict[str, int] | None:
        if metadata not in self._sizes:
            self._sizes[metadata] = _stated_sizes(metadata)
        return self._sizes[metadata]

    def missing(self, metadata: str) -> list[str]:
        """The shards that a metadata file lists, but that are not in its folder."""
        folder, listed = os.path.dirname(metadata), self._sizes_in(metadata) or {}
        return sorted(name for name in listed if not os.path.lexists(os.path.join(folder, name)))

    def _least_size(self, path: str) -> int | None:
        folder, name = os.path.split(path)
        # Without collectives, each rank writes metadata of its own.
        for metadata in (".metadata", f"{name.rpartition('_')[0]}.metadata"):
            if (sizes := self._sizes_in(os.path.join(folder, metadata))) is not None:
                return sizes.get(name, 0)
        return None

    def examine(
        self, file: IO[bytes], path: str, examine_item: Callable[[IO[bytes]], Contents]
    ) -> Contents:
        kind = kind_of_head(file.read(HEAD_SIZE))
        size, needed = size_of(file), self._least_size(path)
        if kind in (Kind.LFS_POINTER, Kind.WEB_PAGE):
            return Contents(kind)
        if needed and size < needed:
            return Contents(damage=f"it is cut off at {size:,} of at least {needed:,} bytes")
        # A rank or a thread that had no item to write leaves an empty shard.
        if size == 0 and needed == 0:
            return Contents(Kind.CHECKPOINT)
        return examine_shard(file, examine_item)
