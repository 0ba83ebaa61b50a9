"""How much work one file may cost, with everything inside it."""

from __future__ import annotations

import io
import os
import zipfile
from dataclasses import dataclass
from typing import IO, cast

MAX_NESTING = 4
MAX_INDEX_MIB = 32
_MIB = 2**20


class PastLimit(Exception):
    """The message names the limit, such as "more than 4 levels of nesting"."""


@dataclass
class Allowance:
    limit: int
    description: str
    spent: int = 0

    def exceeded(self) -> PastLimit:
        return PastLimit(f"more than {self.description}")

    def require(self, amount: int) -> None:
        if self.spent + amount > self.limit:
            raise self.exceeded()

    def spend(self, amount: int) -> None:
        self.require(amount)
        self.spent += amount


class Budget:
    def __init__(self) -> None:
        self.unpacked = Allowance(256 * _MIB, "256 MiB to unpack")
        self.code = Allowance(32 * _MIB, "32 MiB of code")
        self.opcodes = Allowance(4_000_000, "4,000,000 pickle instructions")
        self.members = Allowance(50_000, "50,000 members to read")
        self.zip_entries = Allowance(500_000, "500,000 zip entries")

    def unpack(self, stream: IO[bytes] | io.BufferedIOBase) -> io.BytesIO:
        """Reads in pieces, because the size that a header states may be false."""
        copy = io.BytesIO()
        while piece := stream.read(_MIB):
            self.unpacked.spend(len(piece))
            copy.write(piece)
        copy.seek(0)
        return copy

    def unzip(self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> io.BytesIO:
        self.unpacked.require(entry.file_size)
        with open_member(archive, entry) as stream:
            return self.unpack(stream)


def open_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> IO[bytes]:
    # For bzip2 and LZMA, `zipfile` puts no bound on what one read unpacks.
    is_encrypted = entry.flag_bits & 1
    if is_encrypted or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise PastLimit(
            "a member that is encrypted, or compressed with another method than deflate"
        )
    if entry.CRC == 0:  # torch can be told to write no checksums
        entry.CRC = None  # type: ignore[assignment]
    return archive.open(entry)


class _Window(io.BufferedIOBase):
    """A part of a file, as a file of its own.

    It refuses large reads, because `zipfile` and `tarfile` read an index or header in one piece.
    """

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def read(self, size: int | None = -1, /) -> bytes:
        left = max(0, self._size - self._position)
        size = left if size is None or size < 0 else min(size, left)
        if size > MAX_INDEX_MIB * _MIB:
            raise PastLimit(f"an index or header of more than {MAX_INDEX_MIB} MiB")
        self._file.seek(self._start + min(self._position, self._size))
        data = self._file.read(size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def window(file: IO[bytes], start: int, size: int) -> IO[bytes]:
    return cast(IO[bytes], _Window(file, start, size))


def size_of(file: IO[bytes]) -> int:
    return file.seek(0, os.SEEK_END)
