"""Compound arguments, laid out as the cells that torchshim.h describes."""

from __future__ import annotations

import struct
from collections.abc import Collection, Mapping
from typing import Any

from torchshim._common.argument_checks import INT64_MAX, MAX_NESTING
from torchshim._native.handle import Handle
from torchshim._native.library import constants, ffi

_WORDS_PER_CELL = 3
_pack_double = struct.Struct("d").pack
_unpack_word = struct.Struct("q").unpack
_NONE, _BOOL, _INT = constants.TS_NONE, constants.TS_BOOL, constants.TS_INT
_TUPLE, _LIST = constants.TS_TUPLE, constants.TS_LIST


class Opaque:
    """Marks a Python object that the shim keeps or calls, but does not look into."""

    def __init__(self, target: object) -> None:
        self.target = target


def _bits(number: float) -> int:
    bits: int = _unpack_word(_pack_double(number))[0]
    return bits


class Request(list[int]):
    """One value, encoded as 64-bit words.

    Pass this object itself to the call, not a copy: it keeps alive what the words point to.
    """

    __slots__ = ("_kept",)

    def __init__(self, value: object) -> None:
        self._kept: list[object] = [value]
        self.add(value, 0)

    def add(self, value: Any, depth: int) -> None:
        if isinstance(value, tuple):
            self.add_items(_TUPLE, value, depth)
        elif value is None:
            self += (_NONE, 0, 0)
        elif isinstance(value, int):
            if not -INT64_MAX - 1 <= value <= INT64_MAX:
                raise OverflowError(f"{value} does not fit in 64 bits")
            self += (_BOOL if isinstance(value, bool) else _INT, value, 0)
        elif isinstance(value, float):
            self += (constants.TS_FLOAT, _bits(value), 0)
        elif isinstance(value, str):
            self.add_bytes(constants.TS_STR, value.encode("utf-8", "surrogateescape"))
        elif isinstance(value, list):
            self.add_items(_LIST, tuple(value), depth)
        elif isinstance(value, Mapping):
            self.add_pairs(constants.TS_DICT, value, depth)
        elif isinstance(value, complex):
            self += (constants.TS_COMPLEX, _bits(value.real), _bits(value.imag))
        else:
            self.add_other(value, depth)

    def add_other(self, value: Any, depth: int) -> None:
        if isinstance(value, Handle):
            self._kept.append(native := value._ptr)
            self += (constants.TS_HANDLE, int(ffi.cast("intptr_t", native)), 0)
        elif isinstance(value, Opaque):
            self += (constants.TS_HOST_OBJECT, id(value.target), 0)
        elif isinstance(value, bytes):
            self.add_bytes(constants.TS_STR, value)
        else:
            raise TypeError(f"libtorch cannot take a {type(value).__name__}")

    def add_bytes(self, tag: int, data: bytes) -> None:
        self._kept.append(buffer := ffi.from_buffer(data))
        self += (tag, int(ffi.cast("intptr_t", buffer)), len(data))

    def add_pairs(self, tag: int, mapping: Mapping[Any, Any], depth: int) -> None:
        self.add_items(tag, [part for pair in mapping.items() for part in pair], depth)

    def add_items(self, tag: int, items: Collection[Any], depth: int) -> None:
        if depth > MAX_NESTING:
            raise ValueError(f"the value is nested over {MAX_NESTING} deep, or contains itself")
        self._kept.append(items)
        self += (tag, len(items), 0)
        start = len(self)
        for item in items:
            self.add(item, depth + 1)
        self[start - 1] = (len(self) - start) // _WORDS_PER_CELL
