"""Finds better names for a trace's variables, which are often `input` or `argument_1`."""

from __future__ import annotations

import re

from torchshim.migrate.decompile.analyses.call_graph import outermost_traces, private_callees
from torchshim.migrate.decompile.ir import Function, Op, Program, Var
from torchshim.migrate.decompile.names import Names

_NAMELESS = re.compile(r"input\d*|argument_\d+")


def _forget_names(function: Function) -> None:
    parameters = {var.hint for var in function.body.inputs}
    for var in (var for op in function.body.walk() for var in op.outputs):
        if _NAMELESS.fullmatch(var.hint) and var.hint not in parameters:
            var.hint = ""


def _improve(function: Function, private: dict[Op, Function]) -> None:
    _forget_names(function)
    packed: dict[Var, list[Var]] = {}
    for op in function.body.ops:
        if op.kind == "prim::TupleUnpack":
            for var, item in zip(op.outputs, packed.get(op.inputs[0], ()), strict=False):
                var.suggestion = item.hint or item.suggestion
        if (callee := private.get(op)) is None:
            continue
        names = Names(var.hint for var in callee.body.inputs)
        for argument, var in zip(op.inputs, callee.body.inputs, strict=False):
            if _NAMELESS.fullmatch(var.hint):
                given = (n for n in (argument.hint, argument.suggestion) if n not in names.taken)
                usable = (n for n in given if n and not _NAMELESS.fullmatch(n))
                var.hint = names.new(next(usable, "size" if var.type.kind == "Int" else "x"))
        _improve(callee, private)
        result = callee.body.outputs[0]
        op.outputs[0].suggestion = result.hint or result.suggestion
        if packing := result.made_by("prim::TupleConstruct"):
            packed[op.outputs[0]] = packing.inputs


def improve_hints(program: Program) -> None:
    private = private_callees(program)
    for function in outermost_traces(program, private):
        _improve(function, private)
    # Freezing inlines torch's layers, and keeps the names that values had in there.
    for function in program.functions if program.is_frozen else ():
        _forget_names(function)
