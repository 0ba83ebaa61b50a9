"""The outermost fields of an ONNX model, which is a protocol buffer without a signature."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import IO

GRAPH, OPERATOR_SETS = 7, 8
_NUMBERS = {1, 5}
_MAX_FIELDS = 100_000


def _varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    return -1


def model_fields(file: IO[bytes]) -> Iterator[tuple[int, int]]:
    """The number and end offset of each field. Stops at the first that is invalid in a model."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    for _ in range(_MAX_FIELDS):
        number, wire_type = divmod(_varint(file), 8)
        if number < 1 or wire_type != (0 if number in _NUMBERS else 2):
            return
        if (value := _varint(file)) < 0:
            return
        end = file.tell() + (value if wire_type else 0)
        yield number, end
        file.seek(min(end, size))
