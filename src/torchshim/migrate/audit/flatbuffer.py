"""The code inside a mobile flatbuffer, whose layout is libtorch's `mobile_bytecode.fbs`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import IO

from torchshim.migrate.audit import code
from torchshim.migrate.audit.contents import Contents, Damaged
from torchshim.migrate.audit.limits import Budget, size_of, window

_IVALUES, _JIT_SOURCES = 4, 8  # fields of the module
_CONTENT = 1  # a field of a source file


class _Reader:
    def __init__(self, file: IO[bytes], budget: Budget) -> None:
        self._file, self._size, self._budget = file, size_of(file), budget

    def _require(self, start: int, size: int) -> None:
        if not 0 <= start <= self._size - size:
            raise Damaged("it is cut off, or an offset in it is wrong")

    def _number(self, position: int, width: int = 4, signed: bool = False) -> int:
        self._require(position, width)
        self._file.seek(position)
        return int.from_bytes(self._file.read(width), "little", signed=signed)

    def follow(self, position: int) -> int:
        return position + self._number(position)

    def field(self, table: int, number: int) -> int | None:
        layout = table - self._number(table, signed=True)
        slot = 4 + 2 * number
        offset = self._number(layout + slot, 2) if slot < self._number(layout, 2) else 0
        return self.follow(table + offset) if offset else None

    def tables(self, table: int, number: int) -> Iterator[int]:
        if (vector := self.field(table, number)) is not None:
            self._require(vector + 4, 4 * (count := self._number(vector)))
            yield from (self.follow(vector + 4 + 4 * index) for index in range(count))

    def source(self, table: int) -> bytes:
        self._budget.members.spend(1)
        if (start := self.field(table, _CONTENT)) is None:
            return b""
        self._require(start + 4, size := self._number(start))
        self._budget.code.spend(size)
        return window(self._file, start + 4, size).read()


def read_flatbuffer(file: IO[bytes], contents: Contents, budget: Budget) -> None:
    reader = _Reader(file, budget)
    module = reader.follow(0)
    # A flatbuffer is written backwards, so its first value lies at the very end.
    if (first_value := next(reader.tables(module, _IVALUES), None)) is None:
        raise Damaged("it holds no module")
    reader.field(first_value, 1)
    if sources := [reader.source(table) for table in reader.tables(module, _JIT_SOURCES)]:
        code.note_code(contents, sources)
