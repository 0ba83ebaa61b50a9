"""TorchScript's ints have 64 bits. Wraps those results that may plausibly need more.

Wrapping every sum would bury the arithmetic on sizes, which never comes near the limit.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable

from torchshim.migrate.decompile.editing import Replacements, rewrite, users
from torchshim.migrate.decompile.ir import (
    INT,
    Block,
    Effect,
    Function,
    Op,
    Program,
    Var,
    expression,
)
from torchshim.migrate.decompile.operators.signs import is_size, known_values
from torchshim.migrate.decompile.passes.simplifying import carried, jumps, passed

_GROWING = ("aten::mul", "aten::__lshift__")
_OVERFLOWING = (*_GROWING, "aten::add", "aten::sub")
_PASSING_ON = (*_OVERFLOWING, "aten::neg", "prim::abs", "aten::__xor__", "aten::__or__")
_BOUNDING = ("aten::remainder", "aten::__and__")
_LARGE = 2**31

Flows = dict[Hashable, list[Hashable]]


def _is_integer_op(op: Op, kinds: Iterable[str]) -> bool:
    return op.kind in kinds and all(var.type.kind == "Int" for var in op.inputs + op.outputs)


def _is_large(var: Var) -> bool:
    return any(isinstance(value, int) and abs(value) >= _LARGE for value in known_values(var))


def _is_small(var: Var) -> bool:
    return var.is_constant and not _is_large(var)


def _edges(program: Program, function: Function, op: Op) -> Iterable[tuple[Hashable, Hashable]]:
    """Pairs of an int and one that may be as large. An attribute's name stands for its values."""
    if _is_integer_op(op, _PASSING_ON) or (
        _is_integer_op(op, _BOUNDING) and not any(map(_is_small, op.inputs))
    ):
        yield from ((var, op.outputs[0]) for var in op.inputs)
    elif op.kind == "prim::If":
        for block in op.blocks:
            yield from zip(block.outputs, op.outputs, strict=True)
    elif op.kind == "py::loop":
        for values in (op.inputs[1:], *map(passed, jumps(op.blocks[0]))):
            yield from zip(values, carried(op), strict=True)
        yield from zip(carried(op), op.outputs, strict=True)
    elif op.kind == "prim::SetAttr":
        yield op.inputs[1], op.attributes["name"]
    elif op.kind == "prim::GetAttr":
        yield op.attributes["name"], op.outputs[0]
    elif op.kind == "py::return":
        yield op.inputs[0], function
    for callee in program.callees(op):
        yield from zip(op.inputs, callee.body.inputs, strict=False)
        yield from ((callee, var) for var in op.outputs)


def _flows(program: Program) -> Flows:
    flows: Flows = collections.defaultdict(list)
    for function in program.functions:
        edges = [edge for op in function.body.walk() for edge in _edges(program, function, op)]
        for source, target in [*edges, *((var, function) for var in function.body.outputs)]:
            if not isinstance(source, Var):
                flows[source].append(target)
            elif source.type.kind == "Int":
                flows[source if source.path or source.root is None else source.root].append(target)
    return flows


def _reached(flows: Flows, starts: Iterable[Hashable]) -> set[Hashable]:
    found: set[Hashable] = set()
    pending = [target for start in starts for target in flows.get(start, ())]
    while pending:
        item = pending.pop()
        if item not in found:
            found.add(item)
            pending += flows.get(item, ())
    return found


def _sizes(ops: list[Op]) -> set[Var]:
    """The values that are a tensor's size, as the items of a loop over its shape are."""
    found = {var for op in ops for var in op.outputs if is_size(var)}
    for op in ops:
        head = op.inputs[0].op if op.kind == "py::loop" else None
        if head and all(var.type.kind == "List" and var in found for var in head.inputs):
            found.update(set(op.blocks[0].inputs) - set(carried(op)))
    return found


def _starts_overflow(op: Op, flows: Flows, sizes: set[Var]) -> bool:
    if any(map(_is_large, op.inputs)):
        return True
    if op.kind == "aten::__lshift__" and op.inputs[1].constant not in range(
        _LARGE.bit_length() - 1
    ):
        return True
    if not sizes.isdisjoint(op.inputs):
        return False
    if op.kind in _GROWING:
        return not _reached(flows, op.outputs).isdisjoint(op.inputs)
    # A sum grows as a product does if it feeds both of its terms, as in Fibonacci's numbers.
    return not any(var.is_constant for var in op.inputs) and _reached(flows, op.outputs).issuperset(
        op.inputs
    )


def _needs_only_low_bits(user: Op | Block, var: Var, wrapped: set[Op]) -> bool:
    if isinstance(user, Block):
        return False
    if user in wrapped:
        return user.kind != "aten::__lshift__" or user.inputs[1] is not var
    if not _is_integer_op(user, _BOUNDING) or not isinstance(bound := user.inputs[1].constant, int):
        return False
    return bound > 0 and (user.kind == "aten::__and__" or bound.bit_count() == 1)


def _wrap(function: Function, wrapped: set[Op]) -> None:
    readers = users(function.body)

    def rule(op: Op, _: Replacements) -> list[Op] | None:
        if op not in wrapped:
            return None
        (result,) = op.outputs
        if all(_needs_only_low_bits(user, result, wrapped) for user in readers[result]):
            return None
        exact = Var(INT, op=op)
        op.outputs = [exact]
        wrap = expression("wrap_int64(_0)", [exact], result, effect=Effect.NONE, source=op.source)
        return [op, wrap]

    rewrite(function.body, rule)


def wrap_overflow(program: Program) -> None:
    """Runs once loops are `py::loop`s."""
    ops = [op for function in program.functions for op in function.body.walk()]
    flows, sizes = _flows(program), _sizes(ops)
    candidates = [op for op in ops if _is_integer_op(op, _OVERFLOWING)]
    starts = [op.outputs[0] for op in candidates if _starts_overflow(op, flows, sizes)]
    large = {*starts, *_reached(flows, starts)}
    wrapped = {op for op in candidates if op.outputs[0] in large}
    for function in program.functions if wrapped else ():
        _wrap(function, wrapped)
