"""TorchScript's ints have 64 bits. Wraps those results that may plausibly need more.

Wrapping every sum would bury the arithmetic on sizes, which never comes near the limit.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable

from torchshim.migrate.decompile.analyses.flows import Read, flows, reachable
from torchshim.migrate.decompile.analyses.signs import is_size
from torchshim.migrate.decompile.ir import INT, Block, Function, Op, Program, Var, pure_call
from torchshim.migrate.decompile.ir_edits import Replacements, rewrite, users

_GROWING = ("aten::mul", "aten::__lshift__")
_OVERFLOWING = (*_GROWING, "aten::add", "aten::sub")
_PASSING_ON = (*_OVERFLOWING, "aten::neg", "prim::abs", "aten::__xor__", "aten::__or__")
_BOUNDING = ("aten::remainder", "aten::__and__")
_LARGE = 2**31

Flows = dict[Hashable, list[Hashable]]


def _is_integer_op(op: Op, kinds: Iterable[str]) -> bool:
    return op.kind in kinds and all(var.type.kind == "Int" for var in op.inputs + op.outputs)


def _is_large(var: Var) -> bool:
    return any(isinstance(value, int) and abs(value) >= _LARGE for value in var.known_values())


def _is_small(var: Var) -> bool:
    return var.is_constant and not _is_large(var)


def _passes_on(op: Op) -> bool:
    """Whether its result may be as large as an operand."""
    is_unbounded = _is_integer_op(op, _BOUNDING) and not any(map(_is_small, op.inputs))
    return is_unbounded or _is_integer_op(op, _PASSING_ON)


def _successors(program: Program) -> Flows:
    """For each int, the ints that are computed from it and may be as large."""
    found: Flows = collections.defaultdict(list)
    computed = ((var, op.outputs[0]) for op in filter(_passes_on, program.ops) for var in op.inputs)
    passed = (edge for function in program.functions for edge in flows(program, function))
    for read, target in (*computed, *passed):
        source = read.var if isinstance(read, Read) else read
        if not isinstance(source, Var):
            found[source].append(target)
        elif source.type.kind == "Int":
            found[source if source.path or source.root is None else source.root].append(target)
    return found


def _sizes(ops: list[Op]) -> set[Var]:
    """The values that are tensor sizes, including the items of a loop over a shape."""
    found = {var for op in ops for var in op.outputs if is_size(var)}
    for op in ops:
        if op.head and all(var.type.kind == "List" and var in found for var in op.head.inputs):
            found.update(set(op.blocks[0].inputs) - set(op.carried))
    return found


def _starts_overflow(op: Op, edges: Flows, sizes: set[Var]) -> bool:
    if any(map(_is_large, op.inputs)):
        return True
    if op.kind == "aten::__lshift__" and op.inputs[1].constant not in range(
        _LARGE.bit_length() - 1
    ):
        return True
    if not sizes.isdisjoint(op.inputs):
        return False
    if op.kind in _GROWING:
        return not reachable(edges, op.outputs).isdisjoint(op.inputs)
    # A sum grows as a product does if it feeds both of its terms, as in Fibonacci's numbers.
    return not any(var.is_constant for var in op.inputs) and reachable(
        edges, op.outputs
    ).issuperset(op.inputs)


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
        return [op, pure_call("wrap_int64", [exact], result)]

    rewrite(function.body, rule)


def wrap_overflow(program: Program) -> None:
    ops = list(program.ops)
    edges, sizes = _successors(program), _sizes(ops)
    candidates = [op for op in ops if _is_integer_op(op, _OVERFLOWING)]
    starts = [op.outputs[0] for op in candidates if _starts_overflow(op, edges, sizes)]
    large = {*starts, *reachable(edges, starts)}
    wrapped = {op for op in candidates if op.outputs[0] in large}
    for function in program.functions if wrapped else ():
        _wrap(function, wrapped)
