"""The Python in a Jupyter notebook, without IPython's own syntax."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_OTHER_LANGUAGES = re.compile(
    r"%%(bash|sh|cmd|!|sx|system|script(?! +\S*python)|perl|ruby|R|html|HTML|javascript|js|latex"
    r"|markdown|svg|SVG|sql|bigquery|cython|shell|(writefile|file)(?!.*\.py\b))(\s|$)"
)
_OTHER_PROGRAMS = re.compile(r"%%(writefile|file|script|python\d?|pypy)\b")
_ASSIGNMENT = r"(?:[\w.]+(?: *, *[\w.]+)* *= *)?"
_TIMER = re.compile(
    rf"([ \t]*{_ASSIGNMENT})%%?(?:timeit|time|[lm]?prun|memit)\b"
    r"(?: +-(?:[fmnrplsTD] *[\w.]+|[\w-]+))*(?: +(?=[^\s#]))?"
)
_COMMAND = re.compile(
    rf"""([ \t]*)
    (?: {_ASSIGNMENT.replace(" ", "[ ]")} [!%]
      | \? | [\w.*]+\?\??[ ]*$
      # IPython runs these without a percent sign too.
      | (?:pip|conda|mamba|uv|cd|ls|cat|cp|mv|rm|mkdir|env|run|load_ext|matplotlib)
        [ ]+(?:[\w/~"'$]|-+\w|\.[./]|\.$)
    )(?:.*\\\n)*.*""",
    re.VERBOSE | re.MULTILINE,
)
_TOKEN = re.compile(
    r"""\#[^\n]* | ('{3}|"{3}) (?:\\.|[^\\])*? \1 | (['"]) (?:\\.|[^\\\n])*? \2
    | \\\n | [][(){}\n]""",
    re.VERBOSE | re.DOTALL,
)
"""A comment, a string, an escaped line break, a bracket or a line break."""


class Cell(NamedTuple):
    number: int
    python: str
    """The cell's Python code, with its line numbers unchanged."""
    is_program: bool
    """Whether it runs in another process, and so shares no variables with the notebook."""


def _end_of_statement(code: str, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(code, start):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == "\n" and depth <= 0:
            return token.end()
    return len(code)


def _without_commands(code: str) -> Iterator[str]:
    """Only a statement can start with `%` or `!`, and not a line inside a string or brackets."""
    start = 0
    while start < len(code):
        if timer := _TIMER.match(code, start):
            yield timer[1]
            start = timer.end()
        if command := _COMMAND.match(code, start):
            yield command[1] + "pass" + "\n" * command[0].count("\n")
            start = command.end()
        end = _end_of_statement(code, start)
        yield code[start:end]
        start = end


def _is_python(metadata: object) -> bool:
    match metadata:
        case (
            {"kernelspec": {"language": str(name)}}
            | {"language_info": {"name": str(name)}}
            | {"language": str(name)}
        ):
            return not name or "python" in name.lower()
    return True


def _sources(notebook: Any) -> Iterator[tuple[int, str]]:
    match notebook:
        case {"cells": list(cells)}:
            pass
        case {"worksheets": [*sheets]} if all(isinstance(sheet, dict) for sheet in sheets):
            cells = [cell for sheet in sheets for cell in sheet.get("cells") or []]
        case _:
            raise ValueError("it has no list of cells")
    for number, cell in enumerate(cells if _is_python(notebook.get("metadata")) else [], 1):
        match cell:
            case {"cell_type": "code", "source": source} | {"cell_type": "code", "input": source}:
                yield number, "".join(source or "")


def python_cells(data: bytes) -> list[Cell]:
    """Raises `ValueError` or `TypeError` if the data is not a notebook of format 3 or 4."""
    cells = []
    for number, source in _sources(json.loads(data)):
        code = re.sub(r"\r\n?", "\n", source)
        # IPython takes the first line's indentation off each line.
        indent = code[: len(code) - len(code.lstrip())].rpartition("\n")[2]
        code = re.sub(f"(?m)^{re.escape(indent)}", "", code)
        if not _OTHER_LANGUAGES.match(code.lstrip()):
            is_program = bool(_OTHER_PROGRAMS.match(code.lstrip()))
            cells.append(Cell(number, "".join(_without_commands(code)), is_program))
    return cells
