"""Constant folding and dead code elimination."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torchshim.migrate.decompile.analyses.effects import effect_of
from torchshim.migrate.decompile.analyses.flows import Read, merges
from torchshim.migrate.decompile.ir import (
    TENSOR,
    UNDEFINED,
    Block,
    Effect,
    Op,
    Program,
    Var,
    constant,
)
from torchshim.migrate.decompile.ir_edits import Replacements, identity, reached, resolved, rewrite

_COMPARISONS: dict[str, Callable[..., Any]] = {
    **{f"aten::{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "aten::__not__": operator.not_,
    "aten::__and__": operator.and_,
    "aten::__or__": operator.or_,
    "aten::Bool": bool,
}
_MAY_BE_NONE = {"Optional", "Union", "Any", "None"}


def _decided(op: Op) -> Var | None:
    """The operator's only result, if that is known without running it."""
    first = op.inputs[0] if op.inputs else None
    if first is None:
        return None
    if op.kind in _COMPARISONS and all(
        isinstance(v.constant, (int, float, str)) for v in op.inputs
    ):
        return constant(_COMPARISONS[op.kind](*(var.constant for var in op.inputs)))
    if op.kind == "aten::__and__" and first.type.kind == op.inputs[1].type.kind == "Bool":
        known = [var for var in op.inputs if var.equals(True)]
        return next((var for var in op.inputs if var not in known), None) if known else None
    if op.kind in ("aten::__is__", "aten::__isnot__") and op.inputs[1].equals(None):
        is_known = first.is_constant and first.constant is not UNDEFINED
        if is_known or first.type.kind not in _MAY_BE_NONE:
            return constant(first.equals(None) == (op.kind == "aten::__is__"))
    if op.kind in ("aten::__is__", "aten::__isnot__") and first.type == TENSOR:
        is_same = identity(first) == identity(op.inputs[1])
        return constant(op.kind == "aten::__is__") if is_same else None
    if op.kind == "prim::TupleIndex" and (made := first.made_by("prim::TupleConstruct")):
        index = op.inputs[1].constant
        return made.inputs[index] if isinstance(index, int) and not first.type.fields else None
    return None


def _merge_equal_results(op: Op, replacements: Replacements) -> bool:
    """Drops each branch output that is the same outer value on both sides, or is a duplicate."""
    inside = {var for block in op.blocks for inner in block.ops for var in inner.outputs}
    seen: dict[object, Var] = {}
    kept = []
    for index, result in enumerate(op.outputs):
        given = [block.outputs[index] for block in op.blocks]
        defined = [var for var in given if var.constant is not UNDEFINED] or given
        key = tuple(map(identity, given))
        first = defined[0]
        if len({identity(var) for var in defined}) == 1 and (first.root or first) not in inside:
            # A type that a check has narrowed holds only inside that branch.
            whole = first.root if first.root and not first.path else first
            is_exact = whole.type == result.type
            replacements[result] = whole if is_exact else reached(whole, (), result.type)
        elif seen.setdefault(key, result) is not result:
            replacements[result] = seen[key]
        else:
            kept.append(index)
    return _keep_outputs(op, kept)


def _keep_outputs(branch: Op, kept: list[int]) -> bool:
    changed = len(kept) != len(branch.outputs)
    branch.outputs = [branch.outputs[index] for index in kept]
    for block in branch.blocks:
        block.outputs = [block.outputs[index] for index in kept]
    return changed


def _drop_unchanging(loop: Op, replacements: Replacements) -> bool:
    """Stops carrying each value that stays what it was before the loop."""
    given, kept = [jump.carried for jump in loop.blocks[0].jumps], []
    for index, (inner, final) in enumerate(zip(loop.carried, loop.outputs, strict=True)):
        initial = loop.inputs[1 + index]
        same = identity(inner), identity(initial)
        if all(identity(values[index]) in same for values in given):
            replacements[inner] = replacements[final] = initial
        else:
            kept.append(index)
    changed = len(kept) != len(loop.outputs)
    keep_carried(loop, kept)
    return changed


def _fold(op: Op, replacements: Replacements) -> list[Op] | None:
    if (known := _decided(op)) is not None:
        replacements[op.outputs[0]] = known
        return []
    if op.kind == "prim::TupleUnpack" and (made := op.inputs[0].made_by("prim::TupleConstruct")):
        replacements.update(zip(op.outputs, made.inputs, strict=True))
        return []
    if op.kind == "py::loop":
        return [op] if _drop_unchanging(op, replacements) else None
    if op.kind != "prim::If":
        return None
    if isinstance(op.inputs[0].constant, bool):
        taken = op.blocks[0 if op.inputs[0].constant else 1]
        for result, given in zip(op.outputs, taken.outputs, strict=True):
            replacements[result] = resolved(given, replacements)
        return taken.ops
    return [op] if _merge_equal_results(op, replacements) else None


def fold_constants(body: Block) -> bool:
    return rewrite(body, _fold)


def keep_carried(loop: Op, kept: list[int]) -> None:
    def chosen(variables: list[Var]) -> list[Var]:
        fixed = len(variables) - len(loop.outputs)
        return variables[:fixed] + [variables[fixed + index] for index in kept]

    body = loop.blocks[0]
    for jump in body.jumps:
        jump.inputs = chosen(jump.inputs)
    body.inputs, loop.inputs = chosen(body.inputs), chosen(loop.inputs)
    loop.outputs = chosen(loop.outputs)


def _live(body: Block) -> set[Var | Op]:
    """The outputs, the operators with side effects, and everything that those depend on."""
    needs: dict[Var | Op, list[Var | Op]] = {}
    pending: list[Var | Op] = [*body.outputs]

    def visit(block: Block, parent: list[Op]) -> None:
        for op in block.ops:
            needs.update((var, [op]) for var in op.outputs)
            needs[op] = [*parent, *op.inputs]
            if op.kind in ("py::continue", "py::break", "py::loop"):
                needs[op] = [*parent, *op.inputs[: op.kind != "py::break"]]
            for source, var in merges(op):
                needs.setdefault(var, []).append(source.var if isinstance(source, Read) else source)
            if not op.blocks and effect_of(op) == Effect.WRITES:
                pending.append(op)
            for inner_block in op.blocks:
                visit(inner_block, [op])
                if op.kind not in ("prim::If", "py::loop"):
                    needs[op] += inner_block.outputs

    visit(body, [])
    live: set[Var | Op] = set()
    while pending:
        item = pending.pop()
        item = item.root or item if isinstance(item, Var) else item
        if item not in live:
            live.add(item)
            pending += needs.get(item, ())
    return live


def drop_dead_code(body: Block) -> bool:
    live, changed = _live(body), False
    for block in body.nested():
        ops = []
        for op in block.ops:
            changed |= op not in live
            if op not in live:
                continue
            ops.append(op)
            if op.kind == "prim::If":
                changed |= _keep_outputs(op, [i for i, v in enumerate(op.outputs) if v in live])
            elif op.kind == "py::loop":
                keep_carried(op, [i for i, var in enumerate(op.carried) if var in live])
        block.ops = ops
    return changed


def simplify(body: Block) -> None:
    while fold_constants(body) | drop_dead_code(body):
        pass


def simplify_all(program: Program) -> None:
    for function in program.functions:
        simplify(function.body)
