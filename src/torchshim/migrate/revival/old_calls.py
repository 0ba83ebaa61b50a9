"""Replaces calls of removed operators, and calls whose arguments torch no longer takes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection

from torchshim.migrate.revival import archive_code as code
from torchshim.migrate.revival.archive_code import Records
from torchshim.migrate.revival.old_functions import SOURCE

_BOOL = 11  # torch.bool, as an archive writes it
_IRFFT_DEFAULTS = ["", "", "False", "True", "annotate(List[int], [])"]


def calls_of(operators: Collection[str]) -> re.Pattern[str]:
    return code.call_pattern(rf"torch\.({'|'.join(sorted(operators))})")


def _replacement(library: str, operator: str, arguments: list[str]) -> str | None:
    function = f"{library}.old_{operator}"
    if any(re.match(r"\w+=", argument) for argument in arguments):
        raise ValueError(f"aten::{operator} with an out argument")
    if operator == "stft":
        # Only the overload that pads has a string, and two more arguments before `return_complex`.
        pads = len(arguments) > 9 or any(each.startswith('"') for each in arguments[6:7])
        if arguments[9 if pads else 7 :][:1] in (["True"], ["False"]):
            return None
        function = f"{library}.old_centered_stft" if pads else function
    elif operator == "istft":
        function, arguments[0] = "torch.istft", f"{library}.as_complex({arguments[0]})"
    elif operator.startswith("masked_"):
        function, arguments[1] = f"torch.{operator}", f"torch.to({arguments[1]}, {_BOOL})"
    elif operator == "irfft":
        arguments += _IRFFT_DEFAULTS[len(arguments) :]  # a function's default cannot be a list
    return f"{function}({', '.join(arguments)})"


def replace_old_calls(records: Records, operators: Collection[str]) -> None:
    """Raises ValueError, which names the call and its line, for one that has no replacement."""
    names = (f"__torch__.old_torch{number or ''}" for number in itertools.count())
    library = next(name for name in names if code.record_of(name) not in records)
    calls = calls_of(operators)
    for record in list(filter(code.is_code, records)):
        lines = code.lines_of(records, record)
        for number, line in enumerate(lines):
            try:
                lines[number] = code.replace_calls(
                    line, calls, lambda *call: _replacement(library, *call)
                )
            except ValueError as error:
                raise ValueError(f"{error}, at {record}:{number + 1}: {line.strip()}") from None
        code.replace_lines(records, record, lines)
    records[code.record_of(library)] = SOURCE.replace("LIBRARY", library).encode()
