"""Drops what a trace repeats: reads of one size, arguments that no layer reads, equal methods."""

from __future__ import annotations

import re
from collections.abc import Hashable

from torchshim.migrate.decompile.analyses.call_graph import (
    call_sites,
    outermost_traces,
    private_callees,
)
from torchshim.migrate.decompile.analyses.effects import effect_of, is_mutable, shapes_change
from torchshim.migrate.decompile.analyses.equality import Equality
from torchshim.migrate.decompile.ir import TENSOR, Effect, Function, Op, Program, Var
from torchshim.migrate.decompile.ir_edits import Replacements, identity, rewrite, users
from torchshim.migrate.decompile.rewrites.simplification import drop_dead_code


def _share_numbers(function: Function, shapes_may_change: bool) -> None:
    known: dict[Hashable, Var] = {}

    def rule(op: Op, replacements: Replacements) -> list[Op] | None:
        if op.operator is None or len(op.outputs) != 1 or is_mutable(op.outputs[0].type):
            return None
        if effect_of(op, shapes_change=shapes_may_change) != Effect.NONE:
            return None
        (result,) = op.outputs
        first = known.setdefault((op.kind, *map(identity, op.inputs)), result)
        if first is result:
            return None
        replacements[result], first.hint = first, first.hint or result.hint
        return []

    rewrite(function.body, rule)


def _pass_as_list(call: Op, callee: Function) -> list[Op]:
    """A trace spreads a list over several parameters. Returns what makes the list for the call."""
    body = callee.body
    gathering = body.ops[0] if body.ops and body.ops[0].kind == "prim::ListConstruct" else None
    if (
        gathering is None
        or not gathering.inputs
        or not set(gathering.inputs) <= set(body.inputs[1:])
    ):
        return []
    readers, given = users(body), dict(zip(body.inputs, call.inputs, strict=True))
    if gathering.inputs[0].type != TENSOR or any(len(readers[var]) > 1 for var in gathering.inputs):
        return []
    (parameter,) = body.ops.pop(0).outputs
    made = Op(gathering.kind, [given.pop(var) for var in gathering.inputs], [Var(parameter.type)])
    parameter.hint, parameter.op = "tensors", None
    body.inputs, call.inputs = [*given, parameter], [*given.values(), *made.outputs]
    return [made]


def _tidy_calls(function: Function, private: dict[Op, Function]) -> None:
    ops: list[Op] = []
    for op in function.body.ops:
        callee = private.get(op)
        if callee and callee.owner and not any(each.layer for each in callee.owner.instances):
            _tidy_calls(callee, private)
            readers, given = (
                users(callee.body),
                dict(zip(callee.body.inputs, op.inputs, strict=True)),
            )
            callee.body.inputs[1:] = [var for var in callee.body.inputs[1:] if readers[var]]
            op.inputs = [given[var] for var in callee.body.inputs]
            ops += _pass_as_list(op, callee)
        ops.append(op)
    function.body.ops = ops
    drop_dead_code(function.body)


def drop_repeats(program: Program) -> None:
    private, shapes_may_change = private_callees(program), shapes_change(program)
    for function in outermost_traces(program, private):
        _tidy_calls(function, private)
    for function in program.functions:
        if function.is_traced and not any(op.blocks for op in function.body.ops):
            _share_numbers(function, shapes_may_change)


def _note_unhooked_calls(program: Program) -> None:
    inner = (cls for cls in program.classes if cls is not program.root.cls)
    names = {cls.name: None for cls in inner for m in cls.methods if re.fullmatch(r"forward\d+", m)}
    if names:
        program.notes.append(
            f"the trace ran other code on later calls of {', '.join(names)}, so those calls go to "
            "forward1, forward2 and so on, and do not run that module's own hooks"
        )


def merge_repeated_calls(program: Program) -> None:
    """A trace gives a module `forward1` for its second call. Drops those that repeat `forward`."""
    calls = call_sites(program)
    below = [module.cls for _, module in program.root.named_modules()][1:]
    equality = Equality(program)
    # Children first, because a parent's code includes the names of the methods that it calls.
    for cls in dict.fromkeys(reversed(below)):
        first_of: dict[Hashable, str] = {}
        for name in [name for name in cls.methods if re.fullmatch(r"forward\d*", name)]:
            if (first := first_of.setdefault(equality.code(cls.methods[name]), name)) != name:
                for _, op in calls[cls.methods.pop(name)]:
                    op.name = first if op.inputs[0].type.cls else op.name
    _note_unhooked_calls(program)
