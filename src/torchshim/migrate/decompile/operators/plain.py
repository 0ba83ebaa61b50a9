"""Spells the operators that only TorchScript's interpreter has, and a tensor's properties.

Python's own spelling is used where it means the same, and a function of `support.py` elsewhere.
"""

from __future__ import annotations

import ast
import re

from torchshim.migrate.decompile.ir import Op
from torchshim.migrate.decompile.operators import (
    containers,
    conversions,
    numbers,
    python,
    string_formats,
    strings,
    type_checks,
)

_TOPICS = (python, string_formats, type_checks, conversions, numbers, strings, containers)
# `torch.ops` cannot convert an argument whose type in the schema is a type variable.
_TYPE_VARIABLE = re.compile(r"\bt(\d|Val)?\b")


def spell(op: Op, args: list[ast.expr]) -> ast.expr | ast.stmt | None:
    """The Python for an operator applied to `args`, or None if `operators.tensors` writes it."""
    for topic in _TOPICS:
        spelling: ast.expr | ast.stmt | None = topic.spell(op, args)
        if spelling is not None:
            return spelling
    declared = op.operator.schema.arguments if op.operator else ()
    if any(_TYPE_VARIABLE.search(argument.type) for argument in declared):
        raise op.refusal("Python has nothing that does the same, and cannot call it")
    return None
