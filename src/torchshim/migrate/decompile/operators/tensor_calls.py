"""Arranges an operator's arguments into a call: which to leave out, and which to name."""

from __future__ import annotations

import ast
from typing import Any, NamedTuple

import torch

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.ir import NOT_CONSTANT, Op
from torchshim.migrate.decompile.operators.probe import BACKEND_FLAGS, literal_of

_POSITIONAL = {"flatten": ("end_dim",)}
_ALWAYS_NAMED = {"min", "max", "dtype", "attn_mask", "diagonal", "window", "prepend", "weights"}


class Argument(NamedTuple):
    """`value` and `default` are NOT_CONSTANT where there is none to compare."""

    name: str
    node: ast.expr
    value: Any
    default: Any = NOT_CONSTANT
    type: str = ""
    keyword_only: bool = False

    @property
    def is_optional(self) -> bool:
        return self.default is not NOT_CONSTANT

    @property
    def is_default(self) -> bool:
        is_noise = self.name in BACKEND_FLAGS or (self.name, self.value) == ("pin_memory", False)
        if is_noise and self.is_optional:
            return True
        is_known = self.is_optional and self.value is not NOT_CONSTANT
        # To a Scalar, 1 and 1.0 are different things.
        is_alike = self.type != "number" or type(self.value) is type(self.default)
        return is_known and is_alike and bool(self.value == self.default)


def _default(declared: Any) -> Any:
    if not declared.has_default_value():
        return NOT_CONSTANT
    named = {("dtype", 4): torch.int64, ("memory_format", 0): torch.contiguous_format}
    default = declared.default_value
    return named.get((declared.name, default), default) if type(default) is int else default


def arguments_of(op: Op, schema: Any) -> list[Argument]:
    """The inputs as `_0`, `_1` and so on, beside what torch's own `schema` says of them."""
    return [
        Argument(
            declared.name,
            syntax.name(f"_{position}"),
            literal_of(var),
            _default(declared),
            str(declared.type),
            declared.kwarg_only,
        )
        for position, (declared, var) in enumerate(zip(schema.arguments, op.inputs, strict=True))
    ]


def _is_positional(argument: Argument, position: int, operator: str, is_method: bool) -> bool:
    if argument.keyword_only or (argument.type == "bool" and position > 0):
        return False
    if argument.name == "dim" and (not is_method or operator.endswith("softmax")):
        return False
    if not argument.is_optional or argument.name in _POSITIONAL.get(operator, ()):
        return True
    if argument.name in _ALWAYS_NAMED or "str" in argument.type:
        return False
    return position == 1 or argument.type == "Optional[Tensor]"


def arranged(
    function: ast.expr, arguments: list[Argument], operator: str = "", *, is_method: bool = False
) -> ast.expr:
    """A call without the defaults, which names the arguments that a reader would wonder about."""
    positional: list[ast.expr] = []
    named: dict[str, ast.expr] = {}
    for position, argument in enumerate(arguments):
        if argument.is_default:
            continue
        if len(positional) == position and _is_positional(argument, position, operator, is_method):
            positional.append(argument.node)
        else:
            named[argument.name] = argument.node
    return syntax.call(function, positional[is_method:], named)


def in_full(function: ast.expr, arguments: list[Argument]) -> ast.expr:
    """A call with every argument, named only where it must be."""
    named = {each.name: each.node for each in arguments if each.keyword_only}
    return syntax.call(function, [each.node for each in arguments if not each.keyword_only], named)
