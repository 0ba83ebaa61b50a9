"""Reads from a function's bytecode which loops surround a call, and whether its result is used."""

from __future__ import annotations

import dis
import functools
import sys
from types import CodeType
from typing import NamedTuple


class Loop(NamedTuple):
    offsets: range
    is_for: bool
    is_empty: bool  # it calls nothing and stores nothing, as in `while True: pass`


@functools.lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def discards_result(code: CodeType, offset: int) -> bool:
    """Whether the call at that offset is a statement of its own."""
    names = [i.opname for i in _instructions(code)]
    after = sum(i.offset <= offset for i in _instructions(code))
    after += names[after - 1] == "PRECALL"  # in which Python 3.11 may already make the call
    return names[after : after + 1] == ["POP_TOP"]


def loops_around(code: CodeType, offset: int) -> list[Loop]:
    """The innermost first. A loop ends in a jump back to its head."""
    instructions = _instructions(code)
    # Since Python 3.12, exception handlers lie at the function's end and jump back from there.
    handlers = (i.offset for i in instructions if i.opname == "PUSH_EXC_INFO")
    handlers_from = next(handlers, -1) if sys.version_info >= (3, 12) else -1
    ends = {
        i.argval: i.offset
        for i in instructions
        if "JUMP" in i.opname and "NO_INTERRUPT" not in i.opname
        if i.argval <= i.offset and not i.argval < handlers_from < i.offset
    }
    loops = []
    for head in sorted((head for head, end in ends.items() if head <= offset <= end), reverse=True):
        offsets = range(head, ends[head] + 1)
        names = [
            i.opname for i in instructions if i.offset in offsets and i.opname != "EXTENDED_ARG"
        ]
        is_empty = not any(name.startswith(("CALL", "STORE", "BINARY")) for name in names)
        loops.append(Loop(offsets, names[0] == "FOR_ITER", is_empty))
    return loops
