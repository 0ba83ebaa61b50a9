"""Turns calls of an archive's methods into calls of a stock layer's `forward`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torchshim.migrate.decompile.ir import TENSOR, Class, Function, Op, Program, Type, Var, constant
from torchshim.migrate.decompile.ir_edits import Replacements, rewrite
from torchshim.migrate.decompile.rewrites.simplification import simplify
from torchshim.migrate.decompile.stock.terms import Argument


class StockCall(NamedTuple):
    """How `forward` does the work of one method.

    `arguments` holds constants, the method's `Argument`s and tuples of those. `gives` names the
    tensors that `forward` returns, in the same nested tuples. `returned` arranges those names, or
    None, into the method's result. Without `gives`, the method returns what `forward` does.
    """

    arguments: tuple[Any, ...]
    gives: tuple[Any, ...] = ()
    returned: Any = ()


def passing_on(method: Function) -> StockCall:
    """The call that passes the method's arguments to `forward` unchanged."""
    return StockCall(tuple(map(Argument, range(len(method.body.inputs) - 1))))


def _type_of(shape: Any) -> Type:
    return Type("Tuple", items=tuple(map(_type_of, shape))) if isinstance(shape, tuple) else TENSOR


def _rewritten(op: Op, call: StockCall, replacements: Replacements) -> list[Op]:
    ops: list[Op] = []
    named: dict[str, Var] = {}

    def packed(items: list[Var]) -> Var:
        result = Var(Type("Tuple", items=tuple(item.type for item in items)))
        ops.append(Op("prim::TupleConstruct", items, [result], source=op.source))
        return result

    def given(argument: Any) -> Var:
        if isinstance(argument, tuple):
            return packed([given(item) for item in argument])
        is_passed_on = isinstance(argument, Argument)
        return op.inputs[1 + argument.position] if is_passed_on else constant(argument)

    def unpack(var: Var, shape: Any) -> None:
        if isinstance(shape, str):
            named[shape], var.hint = var, shape
            return
        items = [Var(_type_of(part)) for part in shape]
        ops.append(Op("prim::TupleUnpack", [var], items, source=op.source))
        for item, part in zip(items, shape, strict=True):
            unpack(item, part)

    def picked(wanted: Any) -> Var:
        if isinstance(wanted, tuple):
            return packed([picked(item) for item in wanted])
        return constant(None) if wanted is None else named[wanted]

    inputs = [op.inputs[0], *map(given, call.arguments)]
    result = Var(_type_of(call.gives)) if call.gives else op.outputs[0]
    ops.append(Op(op.kind, inputs, [result], name="forward", source=op.source))
    if call.gives:
        unpack(result, call.gives)
        replacements[op.outputs[0]] = picked(call.returned)
    return ops


def redirect_calls(program: Program, calls: Mapping[tuple[Class, str], StockCall | None]) -> None:
    """Rewrites the calls of these methods. None stands for a method that does nothing."""

    def rule(op: Op, replacements: Replacements) -> list[Op] | None:
        cls = op.inputs[0].type.cls if op.kind == "prim::CallMethod" else None
        if cls is None or (cls, op.name) not in calls:
            return None
        call = calls[cls, op.name]
        if call is None:
            replacements[op.outputs[0]] = constant(None)
            return []
        return _rewritten(op, call, replacements)

    for function in program.functions:
        if rewrite(function.body, rule):
            simplify(function.body)
