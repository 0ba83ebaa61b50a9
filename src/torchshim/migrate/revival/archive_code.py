"""Edits the TorchScript text of an archive, in which each statement is one line."""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Callable, Sequence

from torchshim.migrate.revival import pickles

Records = dict[str, bytes]
"""An archive's files, by their names inside its folder."""

_STRING = r'"(?:\\.|[^"\\])*"'
_PUNCTUATION = re.compile(_STRING + r"|[()\[\]{},]")


def is_code(record: str) -> bool:
    return record.startswith("code/") and record.endswith(".py")


def record_of(qualifier: str) -> str:
    """The record that holds the classes and functions of a name such as "__torch__.model"."""
    return f"code/{qualifier.replace('.', '/')}.py"


def lines_of(records: Records, record: str) -> list[str]:
    # In Latin-1 a character is a byte, which is what the debug records count.
    return records[record].decode("latin-1").split("\n")


def text_of(records: Records) -> str:
    return b"\n".join(records[name] for name in records if is_code(name)).decode("latin-1")


def without_strings(text: str) -> str:
    """The text with its string literals blanked, so that nothing in them is taken for code."""
    return re.sub(_STRING, lambda string: " " * len(string[0]), text)


def arguments_at(line: str, start: int) -> tuple[list[str], int]:
    """The arguments of the call whose bracket ends at `start`, and where that call ends."""
    depth, arguments = 0, []
    for token in _PUNCTUATION.finditer(line, start):
        if depth == 0 and token[0] in ",)":
            arguments.append(line[start : token.start()].strip())
            start = token.end()
            if token[0] == ")":
                return list(filter(None, arguments)), start
        depth += (token[0] in "([{") - (token[0] in ")]}")
    raise ValueError("a call in its code does not end")


def call_pattern(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![\w.]){name}\(")


def replace_calls(
    line: str, calls: re.Pattern[str], rule: Callable[[str, list[str]], str | None]
) -> str:
    """Gives `rule` the pattern's group and the arguments of each call, inner calls first."""
    if calls.search(line):
        for call in reversed(list(calls.finditer(without_strings(line)))):
            arguments, end = arguments_at(line, call.end())
            if (new := rule(call[1], arguments)) is not None:
                line = line[: call.start()] + new + line[end:]
    return line


def _starts(lines: Sequence[str]) -> list[int]:
    return [0, *itertools.accumulate(len(line) + 1 for line in lines)]


def replace_lines(records: Records, record: str, new: Sequence[str]) -> None:
    """Replaces each line by its entry in `new`, and keeps the map to the original source valid."""
    if new == (old := lines_of(records, record)):
        return
    records[record] = "\n".join(new).encode("latin-1")
    if (debug := f"{record}.debug_pkl") not in records:
        return
    old_starts, new_starts = _starts(old), _starts(new)

    def moved(offset: int) -> int:
        line = min(bisect.bisect_right(old_starts, offset), len(old)) - 1
        return new_starts[line] + min(offset - old_starts[line], len(new[line]))

    table = pickles.loads(records[debug])
    # Since torch 1.12, a format's name and a table of strings come before the ranges.
    has_header = bool(table) and isinstance(table[0], str)
    ranges = tuple((moved(offset), *rest) for offset, *rest in (table[-1] if has_header else table))
    records[debug] = pickles.dumps((*table[:-1], ranges) if has_header else ranges)
