"""Merges the copies of a `while` condition, from before the loop and each `continue`, into one."""

from __future__ import annotations

from collections.abc import Iterator

from torchshim.migrate.decompile.ir import Block, Op, Program, Var, constant
from torchshim.migrate.decompile.ir_edits import Matching, Readers, identity, users

_LONGEST_CONDITION = 40


def _continuing(block: Block) -> Iterator[Block]:
    """The blocks that end in a `continue` of the loop whose body this is."""
    for op in block.ops:
        if op.kind == "py::continue":
            yield block
        elif op.kind == "prim::If":
            yield from (each for branch in op.blocks for each in _continuing(branch))


def _only_decides(ops: list[Op], user: Op, readers: Readers) -> bool:
    """Whether these operators' results are used only for the first input of `user`."""
    run = Block([], ops, [])
    inside = {user, *run.walk(), *run.nested()}
    results = [var for op in ops for var in op.outputs]
    return all(set(readers[var]) <= inside and var not in user.inputs[1:] for var in results)


def _repetition(first: list[Op], loop: Op, block: Block, readers: Readers) -> Matching | None:
    """Matches the operators before a loop with those before the `continue` of a block."""
    jump, again = block.ops[-1], block.ops[-1 - len(first) : -1]
    slots = list(zip(loop.inputs[1:], jump.carried, loop.carried, strict=True))

    def outside(early: Var, late: Var) -> Var | None:
        pair = identity(early), identity(late)
        changing = (now for a, b, now in slots if (identity(a), identity(b)) == pair)
        return late if pair[0] == pair[1] else next(changing, None)

    matching = Matching(outside)
    repeats = matching.ops(first, again) and matching.twins.get(loop.inputs[0]) is jump.inputs[0]
    return matching if repeats and _only_decides(again, jump, readers) else None


def _move_to_head(before: list[Op], loop: Op, readers: Readers) -> None:
    body = loop.blocks[0]
    blocks = list(_continuing(body))
    for length in range(1, min(len(before), _LONGEST_CONDITION) + 1):
        first = before[-length:]
        found = [each for block in blocks if (each := _repetition(first, loop, block, readers))]
        readings = {tuple(identity(var) for _, _, var in each.edits) for each in found}
        if len(found) == len(blocks) and len(readings) == 1 and _only_decides(first, loop, readers):
            found[0].apply()
            *condition, jump = blocks[0].ops[-1 - length :]
            leave = Block([], [Op("py::break", loop.carried, [])], [])
            check = Op(
                "prim::If", jump.inputs[:1], [], [Block([], [], []), leave], source=loop.source
            )
            for block in blocks:
                del block.ops[-1 - length : -1]
                block.ops[-1].inputs[0] = constant(True)
            del before[-length:]
            body.ops[:0], loop.inputs[0] = [*condition, check], constant(True)
            return


def share_conditions(program: Program) -> None:
    for function in program.functions:
        readers = users(function.body)
        for block in list(function.body.nested()):
            ops: list[Op] = []
            for op in block.ops:
                if op.kind == "py::loop" and op.head is None:
                    _move_to_head(ops, op, readers)
                ops.append(op)
            block.ops = ops
