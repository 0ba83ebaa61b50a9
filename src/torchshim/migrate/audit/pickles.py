"""Following a pickle's instructions with inert stand-ins. Nothing is imported, called or hashed."""

from __future__ import annotations

import os
import pickletools
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from torchshim.migrate.audit.contents import Damaged
from torchshim.migrate.audit.limits import Allowance

_LONGEST_KEPT_STRING = 512


class Global(NamedTuple):
    name: str


@dataclass(eq=False, slots=True)
class Built:
    """What a call would give, or a container. A dict's items alternate between key and value."""

    maker: Any
    items: list[Any]
    state: Any = None


class Storage(NamedTuple):
    type: str
    key: str
    device: str
    elements: int


class EmbeddedZip(NamedTuple):
    offset: int
    size: int
    is_text: bool  # protocol 2 writes bytes as the text that they spell in Latin-1


@dataclass
class Pickled:
    root: Any = None
    globals: set[str] = field(default_factory=set)
    storages: set[Storage] = field(default_factory=set)
    devices: set[str] = field(default_factory=set)
    zips: list[EmbeddedZip] = field(default_factory=list)


_LENGTH_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_OPCODES = {
    opcode.code.encode("latin-1"): (
        opcode.name.removeprefix("LONG_").removeprefix("BIN"),
        opcode.arg.n if opcode.arg else 0,
        -1 if pickletools.markobject in opcode.stack_before else len(opcode.stack_before),
    )
    for opcode in pickletools.opcodes
}
"""By code: the name, the argument's width, and how many operands, or -1 for all up to a mark."""
_CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False}


def _text(data: bytes) -> str:
    return data.decode("utf-8", "replace")


class _Machine:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.found = file, Pickled()
        self.stack: list[Any] = []
        self.marks: list[int] = []

    def line(self) -> bytes:
        line = self.file.readline(_LONGEST_KEPT_STRING * 2048)
        if not line.endswith(b"\n"):
            raise Damaged("a pickle in it is cut off")
        return line[:-1]

    def string(self, name: str, width: int) -> Any:
        size = int.from_bytes(self.file.read(_LENGTH_WIDTHS[width]), "little")
        if size <= _LONGEST_KEPT_STRING:
            data = self.file.read(size)
            return int.from_bytes(data, "little") if name.startswith("LONG") else _text(data)
        if self.file.read(4) == b"PK\x03\x04":
            self.found.zips.append(EmbeddedZip(self.file.tell() - 4, size, "UNICODE" in name))
        self.file.seek(size - 4, os.SEEK_CUR)
        return None

    def named(self, module: object, name: object) -> Global:
        if not isinstance(module, str) or not isinstance(name, str):
            raise Damaged("a pickle in it names no class")
        self.found.globals.add(dotted := f"{module}.{name}")
        return Global(dotted)

    def take(self, count: int) -> list[Any]:
        start = self.marks.pop() if count < 0 else len(self.stack) - count
        if start < 0:
            raise IndexError
        taken = self.stack[start:]
        del self.stack[start:]
        return taken

    def apply(self, name: str, argument: bytes, operands: list[Any]) -> None:
        """The instructions that take operands or make containers."""
        if name.startswith("TUPLE") or name == "EMPTY_TUPLE":
            self.stack.append(tuple(operands))
        elif name in ("REDUCE", "NEWOBJ"):
            match operands:
                case [Global("torch.device"), (str(device),)]:
                    self.found.devices.add(device)
            self.stack.append(Built(operands[0], operands[1:]))
        elif name == "PERSID":
            match operands:
                case [("storage", Global(kind), str(key), str(device), int(elements), *_)]:
                    self.found.storages.add(Storage(kind, key, device, elements))
            self.stack.append(None)
        elif name in ("SETITEMS", "APPENDS", "ADDITEMS", "SETITEM", "APPEND", "BUILD"):
            if not name.endswith("S"):
                self.stack.append(operands.pop(0))
            if isinstance(target := self.stack[-1], Built):
                if name == "BUILD":
                    target.state = operands[0]
                else:
                    target.items += operands
        elif name == "GLOBAL":
            self.stack.append(self.named(_text(argument), _text(self.line())))
        elif name == "STACK_GLOBAL":
            self.stack.append(self.named(*operands))
        elif name == "DUP":
            self.stack += operands * 2
        elif name == "INST":
            self.stack.append(Built(self.named(_text(argument), _text(self.line())), operands))
        elif name not in ("PROTO", "FRAME", "POP", "POP_MARK"):
            self.stack.append(Built(None, operands))

    def run(self, opcodes: Allowance) -> Pickled:
        read, stack = self.file.read, self.stack
        memo: dict[int, Any] = {}
        for count in range(opcodes.limit - opcodes.spent):
            name, width, operands = _OPCODES[read(1)]
            if width < pickletools.UP_TO_NEWLINE:
                stack.append(self.string(name, width))
                continue
            argument = b"" if width == 0 else read(width) if width > 0 else self.line()
            if name == "PUT":
                memo[int.from_bytes(argument, "little") if width > 0 else int(argument)] = stack[-1]
            elif name == "GET":
                stack.append(
                    memo[int.from_bytes(argument, "little") if width > 0 else int(argument)]
                )
            elif name == "MARK":
                self.marks.append(len(stack))
            elif name in ("INT1", "INT2", "INT") and width > 0:
                stack.append(int.from_bytes(argument, "little"))
            elif name in ("NEWTRUE", "NEWFALSE", "NONE", "FLOAT"):
                stack.append(_CONSTANTS.get(name))
            elif name == "MEMOIZE":
                memo[len(memo)] = stack[-1]
            elif name == "STOP":
                opcodes.spend(count)
                self.found.root = stack[-1]
                return self.found
            else:
                self.apply(name, argument, self.take(operands))
        raise opcodes.exceeded()


def read_pickle(file: IO[bytes], opcodes: Allowance) -> Pickled:
    """Reads from the file's position to the pickle's end. Long strings are skipped."""
    try:
        return _Machine(file).run(opcodes)
    except (LookupError, OverflowError):
        raise Damaged("a pickle in it is cut off or garbled") from None
