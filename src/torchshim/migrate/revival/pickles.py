"""Reads and writes the pickles of an archive as inert trees. Nothing is imported or called.

Python's own `pickle` does not do: it rejects libtorch's enums, and libtorch rejects its long ints.
"""

from __future__ import annotations

import pickle
import pickletools
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Global:
    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False)
class Call:
    """A value that a function rebuilds, such as a tensor or a typed list."""

    function: Global
    arguments: Any


@dataclass(eq=False)
class Instance:
    """A module or an object. Without `__getstate__`, its state is a dict of its attributes."""

    cls: Global
    state: Any = None


@dataclass(eq=False)
class Storage:
    """`fields` are "storage", its type, its record's name, its device and its size."""

    fields: tuple[Any, ...]


_VALUES = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "NONE"}
_SHORT_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def _take(stack: list[Any], start: int) -> list[Any]:
    taken = stack[start:]
    del stack[start:]
    return taken


def _apply(name: str, stack: list[Any], marks: list[int]) -> None:
    """Follows an instruction that has no argument."""
    if name == "MARK":
        marks.append(len(stack))
    elif name in ("NEWTRUE", "NEWFALSE"):
        stack.append(name == "NEWTRUE")
    elif name in ("EMPTY_LIST", "EMPTY_DICT"):
        stack.append([] if name == "EMPTY_LIST" else {})
    elif name == "TUPLE" or name in _SHORT_TUPLES:
        start = marks.pop() if name == "TUPLE" else len(stack) - _SHORT_TUPLES[name]
        stack.append(tuple(_take(stack, start)))
    elif name == "APPENDS":
        items = _take(stack, marks.pop())
        stack[-1].extend(items)
    elif name == "SETITEMS":
        items = _take(stack, marks.pop())
        stack[-1].update(zip(items[::2], items[1::2], strict=True))
    elif name == "REDUCE":
        stack.append(Call(*_take(stack, -2)))
    elif name == "NEWOBJ":
        stack.append(Instance(_take(stack, -2)[0]))
    elif name == "BUILD":
        state = stack.pop()
        stack[-1].state = state
    elif name == "BINPERSID":
        stack.append(Storage(stack.pop()))
    elif name not in ("PROTO", "STOP"):
        raise ValueError(f"libtorch writes no {name} into a pickle")


def loads(data: bytes) -> Any:
    """Raises ValueError for what libtorch would not have written."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    try:
        for opcode, argument, _ in pickletools.genops(data):
            if opcode.name in _VALUES:
                stack.append(argument)
            elif opcode.name.endswith("BINPUT"):
                memo[argument] = stack[-1]
            elif opcode.name.endswith("BINGET"):
                stack.append(memo[argument])
            elif opcode.name == "GLOBAL":
                stack.append(Global(*str(argument).split(" ", 1)))
            else:
                _apply(opcode.name, stack, marks)
        return stack[-1]
    except (LookupError, TypeError, AttributeError):
        raise ValueError("a pickle in it is garbled") from None


def _layout(value: Any) -> tuple[bytes, list[Any], bytes]:
    """The bytes before a value's parts, those parts, and the bytes after them."""
    match value:
        case tuple():
            return pickle.MARK, list(value), pickle.TUPLE
        case list():
            return pickle.EMPTY_LIST + pickle.MARK, value, pickle.APPENDS
        case dict():
            items = [part for item in value.items() for part in item]
            return pickle.EMPTY_DICT + pickle.MARK, items, pickle.SETITEMS
        case Call(function, arguments):
            return b"", [function, arguments], pickle.REDUCE
        case Instance(cls, state):
            return _layout(cls)[0] + pickle.EMPTY_TUPLE + pickle.NEWOBJ, [state], pickle.BUILD
        case Storage(fields):
            return b"", [fields], pickle.BINPERSID
        case Global(module, name):
            return pickle.GLOBAL + f"{module}\n{name}\n".encode(), [], b""
    text = value.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(text)) + text, [], b""


def _written(value: Any, memo: dict[int, int]) -> Iterator[bytes]:
    if value is None:
        yield pickle.NONE
    elif isinstance(value, bool):
        yield pickle.NEWTRUE if value else pickle.NEWFALSE
    elif isinstance(value, int):
        yield pickle.LONG1 + struct.pack("<Bq", 8, value)
    elif isinstance(value, float):
        yield pickle.BINFLOAT + struct.pack(">d", value)
    elif id(value) in memo:
        yield pickle.LONG_BINGET + struct.pack("<I", memo[id(value)])
    else:
        before, parts, after = _layout(value)
        yield before
        for part in parts:
            yield from _written(part, memo)
        yield after + pickle.LONG_BINPUT + struct.pack("<I", len(memo))
        memo[id(value)] = len(memo)


def dumps(value: Any) -> bytes:
    """Pickles a tree. An object that occurs twice is still one object when libtorch reads it."""
    return b"".join([pickle.PROTO, b"\x02", *_written(value, {}), pickle.STOP])


def instances_in(root: Any) -> list[Instance]:
    """Each `Instance` in the tree, listed once."""
    found: dict[int, Any] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, (tuple, list, dict, Call, Instance)) and id(value) not in found:
            found[id(value)] = value
            pending += _layout(value)[1]
    return [value for value in found.values() if isinstance(value, Instance)]
