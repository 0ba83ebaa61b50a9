"""Keeps users' text out of the code that torch generates for a program."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from torchshim.migrate.export.internals import torch_symbols
from torchshim.migrate.export.refusal import refusal


def _texts(value: Any) -> Iterator[str]:
    """The strings in a value, the keys of its dicts included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def require_plain_names(program: torch.export.ExportedProgram) -> None:
    """Torch pastes the names of weights between double quotes, in both Python and C++."""
    for name in (*program.state_dict, *program.constants):
        if not name.isprintable() or {*name} & {*'"\\'}:
            raise refusal(
                f"torch.export cannot hold the weight {name!r:.60}, whose name has a double quote, "
                "a backslash or a control character"
            )


def keep_text_out_of_code(program: torch.export.ExportedProgram) -> None:
    """Stops torch from pasting an unsafe string argument, unescaped, into generated code.

    Torch generates that code only for a program that holds its example, so this drops the example.
    Torch then checks only ranges and equality of sizes, so a program with other conditions is
    refused.
    """
    texts = _texts(program.example_inputs)
    if (text := next((x for x in texts if not x.isprintable() or {*x} & {*"'\"\\"}), None)) is None:
        return
    if torch_symbols.has_guards_on_sizes(program):
        raise refusal(
            f"torch.export cannot check both its sizes and the text {text!r:.60}: "
            "give one without quotes, backslashes and control characters, or fix the sizes"
        )
    program.example_inputs = None
