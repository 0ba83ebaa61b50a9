"""TorchScript compiles `break`, `continue` and `return` into flags. This turns them back.

An exit that follows a branch on a flag is moved into that branch, and from there to each place that
sets the flag. The flag is then constant, so it and the branch are removed.
"""

from __future__ import annotations

import itertools

from torchshim.migrate.decompile.analyses.effects import effect_of
from torchshim.migrate.decompile.ir import (
    EXITS,
    UNDEFINED,
    Block,
    Effect,
    Op,
    Program,
    Var,
    constant,
)
from torchshim.migrate.decompile.ir_edits import Replacements, resolved, rewrite
from torchshim.migrate.decompile.rewrites.simplification import drop_dead_code, fold_constants

_JUMPS = EXITS - {"prim::RaiseException"}


def _jump(kind: str, inputs: list[Var]) -> Op:
    if kind == "py::continue" and inputs[0].equals(False):
        return Op("py::break", inputs[1:], [])
    return Op(kind, inputs, [])


def _through(branch: Op, block: Block, variables: list[Var]) -> list[Var]:
    """Maps values after a branch to the values that they have at the end of one of its blocks."""
    given = dict(zip(branch.outputs, block.outputs, strict=True))
    return [resolved(var, given) for var in variables]


def cut_after_exits(body: Block) -> bool:
    """Drops what cannot be reached."""
    changed = False
    for block in body.nested():
        ends = (i for i, op in enumerate(block.ops, 1) if Block([], [op], []).exits)
        if (end := next(ends, None)) is not None:
            changed |= end < len(block.ops)
            changed |= any(var.constant is not UNDEFINED for var in block.outputs)
            del block.ops[end:]
            block.outputs = [constant(UNDEFINED, var.type) for var in block.outputs]
    return changed


def _without_context_ends(block: Block) -> list[Op]:
    """The operators without `prim::Exit`. A jump may move into a `with`, as it also ends it."""
    return [op for op in block.ops if op.kind != "prim::Exit"]


def _use_condition(op: Op, _: Replacements) -> list[Op] | None:
    """Inside a branch on a flag, a jump passes on a known value for that flag."""
    changed = False
    for known, block in zip((True, False), op.blocks, strict=True) if op.kind == "prim::If" else ():
        for jump in block.ops[-1:]:
            if jump.kind in _JUMPS and op.inputs[0] in jump.inputs and not op.inputs[0].is_constant:
                jump.inputs = [constant(known) if v is op.inputs[0] else v for v in jump.inputs]
                changed = True
    return [op] if changed else None


def _is_condition(branch: Op) -> bool:
    """Whether it is an `and` or `or`, and not a branch that sets a flag."""
    if len(branch.outputs) != 1 or effect_of(branch) == Effect.WRITES:
        return False
    computed = (block.outputs[0] for block in branch.blocks if not block.outputs[0].is_constant)
    return any(not (inner := var.made_by("prim::If")) or _is_condition(inner) for var in computed)


def _sink(block: Block) -> bool:
    """Moves a block's final jump into the branch before it."""
    if len(block.ops) < 2 or block.ops[-1].kind not in _JUMPS or block.ops[-2].kind != "prim::If":
        return False
    branch, jump = block.ops[-2:]
    before = _without_context_ends(block)[-3:-2]
    on_flag = before and branch.inputs[0].op is before[0] and before[0].blocks
    decides = jump.kind != "py::break" and (jump.inputs[0].root or jump.inputs[0]) in branch.outputs
    if not on_flag and (not decides or (jump.kind == "py::continue" and _is_condition(branch))):
        return False
    for inner in branch.blocks:
        if not inner.exits:
            inner.ops.append(_jump(jump.kind, _through(branch, inner, jump.inputs)))
    block.ops.pop()
    return True


def _jump_where(before: Op, flag: Var, wanted: bool, kind: str, inputs: list[Var]) -> bool:
    """Adds a jump at each end of a branch or loop where the flag has the wanted value."""
    changed = False
    if before.kind == "py::loop" and kind == "py::return":
        for jump in before.blocks[0].jumps:
            given = dict(zip(before.outputs, jump.carried, strict=True))
            if jump.kind == "py::break" and resolved(flag, given).equals(wanted):
                jump.kind, jump.inputs = kind, [resolved(var, given) for var in inputs]
                changed = True
    for block in before.blocks if before.kind == "prim::If" else ():
        if block.exits:
            continue
        inner_flag, *inner_inputs = _through(before, block, [flag, *inputs])
        if inner_flag.equals(wanted):
            block.ops.append(_jump(kind, inner_inputs))
            changed = True
        elif block.ops and inner_flag.op is block.ops[-1]:
            changed |= _jump_where(block.ops[-1], inner_flag, wanted, kind, inner_inputs)
    return changed


def _thread(block: Block) -> bool:
    changed, ops = False, _without_context_ends(block)
    for before, branch in itertools.pairwise(ops):
        if branch.kind == "prim::If" and (flag := branch.inputs[0]).op is before:
            for wanted, inner in zip((True, False), branch.blocks, strict=True):
                if len(inner.ops) == 1 and (jump := inner.ops[0]).kind in _JUMPS:
                    changed |= _jump_where(before, flag, wanted, jump.kind, jump.inputs)
    return changed


def _flatten(op: Op, replacements: Replacements) -> list[Op] | None:
    """If only one block of a branch does not exit, moves that block's code after the branch."""
    if op.kind == "py::continue" and op.inputs[0].equals(False):
        return [_jump(op.kind, op.inputs)]
    staying = [block for block in op.blocks if not block.exits]
    if op.kind != "prim::If" or len(staying) != 1 or not (staying[0].ops or op.outputs):
        return None
    replacements.update(zip(op.outputs, staying[0].outputs, strict=True))
    rest, staying[0].ops, op.outputs = staying[0].ops, [], []
    for block in op.blocks:
        block.outputs = []
    return [op, *rest]


def _settle(body: Block) -> None:
    while True:
        changed = cut_after_exits(body) | fold_constants(body) | drop_dead_code(body)
        changed |= rewrite(body, _use_condition)
        # From the outside in, so that a jump sinks all the way at once.
        for block in reversed(list(body.nested())):
            changed |= _sink(block) or _thread(block)
        if not changed:
            return


def restore_exits(program: Program) -> None:
    for function in program.functions:
        body = function.body
        body.ops.append(Op("py::return", body.outputs, []))
        body.outputs = []
        _settle(body)
        while rewrite(body, _flatten):
            _settle(body)
