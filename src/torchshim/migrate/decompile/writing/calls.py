"""Writes attribute accesses, and the arguments of calls."""

from __future__ import annotations

import ast
import inspect
import re
from typing import Any, NamedTuple

import torch

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.ir import Class, Op, Program, constant, owners
from torchshim.migrate.decompile.ir_edits import identity

_SPECIAL_METHODS = {
    "__len__": "len(_0)",
    "__getitem__": "_0[_1]",
    "__contains__": "_1 in _0",
    "__add__": "_0 + _1",
    "__sub__": "_0 - _1",
    "__mul__": "_0 * _1",
    "__eq__": "_0 == _1",
    "__lt__": "_0 < _1",
}


def property_of(method: str) -> tuple[str, str] | None:
    """The name of the property that a method implements, and "getter" or "setter"."""
    found = re.fullmatch(r"__(\w+)_(getter|setter)", method)
    return (found[1], found[2]) if found and syntax.is_plain_name(found[1]) else None


def implicit_call(method: str, args: list[ast.expr]) -> ast.expr | ast.stmt | None:
    """The syntax that calls a special method or uses a property."""
    if found := property_of(method):
        place = syntax.attribute(args[0], found[0])
        return place if found[1] == "getter" else syntax.assign(place, args[1])
    template = _SPECIAL_METHODS.get(method, "")
    return syntax.template(template, *args) if template.count("_") == len(args) else None


def member(owner: ast.expr, cls: Class | None, path: tuple[str, ...]) -> ast.expr:
    for holder, name in owners(cls, path):
        if isinstance(step := holder.step(name) if holder else name, str):
            owner = syntax.attribute(owner, step)
        else:
            owner = ast.Subscript(owner, syntax.literal(step[0]), ast.Load())
    return owner


class _Parameter(NamedTuple):
    name: str
    default: Any
    keyword_only: bool = False


def _parameters(program: Program, op: Op) -> list[_Parameter] | None:
    """The callee's parameters, or None unless all possible callees have the same ones."""
    found = [
        [
            _Parameter(
                var.hint,
                identity(constant(each.defaults[var.hint])) if var.hint in each.defaults else None,
                var.hint in each.keyword_only,
            )
            for var in each.body.inputs
        ]
        for each in program.callees(op)
    ]
    cls = op.inputs[0].type.cls if op.kind == "prim::CallMethod" else None
    if not found and cls and cls.instances and (layer := cls.instances[0].layer):
        stock = inspect.signature(getattr(torch.nn, layer.name).forward).parameters.values()
        found = [
            [
                _Parameter(p.name, None if p.default is p.empty else identity(constant(p.default)))
                for p in stock
            ]
        ]
    return found[0] if found and all(each == found[0] for each in found) else None


def call(program: Program, op: Op, function: ast.expr, args: list[ast.expr]) -> ast.expr:
    """Leaves out the arguments that are at their defaults, and names flags."""
    first = int(op.kind == "prim::CallMethod")
    parameters = _parameters(program, op)
    if parameters is None or not all(syntax.is_plain_name(each.name) for each in parameters):
        return syntax.call(function, args[first:])
    positional, keywords, by_name = [], {}, False
    for parameter, var, arg in list(zip(parameters, op.inputs, args, strict=False))[first:]:
        is_default = var.is_constant and parameter.default == identity(var)
        is_flag = parameter.default is not None and isinstance(var.constant, bool)
        by_name |= is_default or is_flag or parameter.keyword_only
        if not by_name:
            positional.append(arg)
        elif not is_default:
            keywords[parameter.name] = arg
    return syntax.call(function, positional, keywords)
