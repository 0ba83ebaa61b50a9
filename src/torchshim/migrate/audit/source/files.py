"""From a Python file or a notebook to its uses, or to the reason why they are not known."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import itertools
import re
import symtable
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import IO

from torchshim._common.text import one_line
from torchshim._formats.detection import HEAD_SIZE, kind_of_head
from torchshim._formats.kinds import Kind
from torchshim.migrate.audit.limits import size_of
from torchshim.migrate.audit.source.notebooks import python_cells
from torchshim.migrate.audit.source.uses import Unit, find_uses, may_have_uses

_MIB = 2**20
_MOST_READ_MIB = 256
_MOST_PARSED_MIB = 4  # A syntax tree takes up to several hundred times the memory of its text.
_MOST_CHECKED_FOR_SYNTAX = 64 * _MIB  # One core takes about five seconds for that.
_TOO_SHORT_TO_CRASH = 50_000
_SHEBANG = re.compile(
    rb"#![^\n]*(python|\b(pypy|torchrun|(uv|pipx|pdm|hatch) ([^\n]* )?run\b(?![^\n]*\b(ba)?sh\b)))"
    # Nix names the interpreter on a second line, and pip lets the shell start it.
    rb"|#![^\n]*\n(#!|'''exec')[^\n]*python"
)
_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"


@dataclass
class Source:
    uses: list[dict[str, int | str]] = field(default_factory=list)
    problem: str = ""
    """Why some of the code was not read, such as "line 3 does not parse ..."."""
    may_hide_uses: bool = False
    only_searched: bool = False


class _Unparsed(Exception):
    pass


def is_python_file(path: str) -> bool:
    return path.lower().endswith((".py", ".pyw"))


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def largest_to_parse(sizes: Iterable[int]) -> int:
    """The size up to which a Python file is parsed even if a text search rules out any use.

    Such parsing finds only syntax errors, and takes nearly all of the time in a large tree.
    """
    sizes = sorted(sizes)
    for size, total in zip(sizes, itertools.accumulate(sizes), strict=True):
        if total > _MOST_CHECKED_FOR_SYNTAX:
            return min(size - 1, _MOST_PARSED_MIB * _MIB)
    return _MOST_PARSED_MIB * _MIB


def _parse(code: str | bytes, cell: int | None = None) -> Unit:
    where = [] if cell is None else [f"cell {cell}"]
    if len(code) > _MOST_PARSED_MIB * _MIB:
        raise _Unparsed(f"{', '.join(where) or 'it'} has more than {_MOST_PARSED_MIB} MiB of code")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as for an invalid escape sequence
            text = code if isinstance(code, str) else importlib.util.decode_source(code)
            if sys.version_info < (3, 11) and len(code) > _TOO_SHORT_TO_CRASH:
                # Python 3.10's `ast.parse` crashes on a very deep tree. `symtable` raises instead.
                with contextlib.suppress(SyntaxError):
                    symtable.symtable(text, "", "exec")
            return Unit(ast.parse(text), text, cell)
    except SyntaxError as error:
        where += [f"line {error.lineno}"] if error.lineno else []
        cause = error.msg
    except (ValueError, LookupError) as error:
        cause = str(error)
    except (RecursionError, MemoryError):
        cause = "it is nested too deeply"
    what = ", ".join(where) or "it"
    raise _Unparsed(f"{what} does not parse as {_PYTHON} ({one_line(cause[:200])})")


def _is_valid(data: bytes) -> bool:
    """Checks the syntax in about 60% of the time of `ast.parse`, as it builds no Python tree."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            symtable.symtable(importlib.util.decode_source(data), "", "exec")
    except (SyntaxError, ValueError, LookupError, RecursionError, MemoryError):
        return False
    return True


def _read_python(data: bytes, largest_parsed: int) -> Source:
    # Without its null bytes, a file in UTF-16 can be searched too.
    is_suspect = may_have_uses(data.replace(b"\0", b""))
    if not is_suspect and len(data) > largest_parsed:
        return Source(only_searched=True)
    if not is_suspect and _is_valid(data):
        return Source()
    try:
        unit = _parse(data)
    except _Unparsed as error:
        return Source(problem=str(error), may_hide_uses=is_suspect)
    return Source(find_uses([unit]) if is_suspect else [])


def _read_notebook(data: bytes) -> Source:
    try:
        cells = python_cells(data)
    except (ValueError, TypeError) as error:
        problem = f"it does not parse as a notebook ({one_line(str(error)[:200])})"
        return Source(problem=problem, may_hide_uses=True)
    is_suspect = may_have_uses("\n".join(cell.python for cell in cells).encode(errors="replace"))
    source, shared, programs = Source(), list[Unit](), list[Unit]()
    for cell in cells:
        try:
            (programs if cell.is_program else shared).append(_parse(cell.python, cell.number))
        except _Unparsed as error:
            source.problem, source.may_hide_uses = source.problem or str(error), is_suspect
    if is_suspect:
        uses = [
            use for units in [shared, *([unit] for unit in programs)] for use in find_uses(units)
        ]
        source.uses = sorted(uses, key=lambda use: use["cell"])
    return source


def read_source(file: IO[bytes], path: str, largest_parsed: int) -> Source | None:
    """Finds the uses in a file. Gives None if it is not source code."""
    head = file.read(HEAD_SIZE)
    is_source = is_python_file(path) or is_notebook(path) or _SHEBANG.match(head)
    if not is_source or kind_of_head(head) not in (Kind.UNKNOWN, Kind.WEB_PAGE):
        return None
    if size_of(file) > _MOST_READ_MIB * _MIB:
        return Source(problem=f"it is larger than {_MOST_READ_MIB} MiB", may_hide_uses=True)
    file.seek(0)
    data = file.read()
    try:
        return _read_notebook(data) if is_notebook(path) else _read_python(data, largest_parsed)
    except RecursionError:
        return Source(problem="it is nested too deeply", may_hide_uses=True)
