"""Cuts long chains of early returns and `elif`s, which TorchScript nests, into shallow pieces.

Torch recurses into each nested cond when it saves, loads or runs a program, and traces each again
when it lowers one.
"""

from __future__ import annotations

import itertools

from torchshim.migrate.decompile.ir import BOOL, UNDEFINED, Block, Op, Var, constant
from torchshim.migrate.decompile.ir_edits import resolved, substitute, users

# A cut costs a few more operators, so only a chain with more links than LONGEST is cut.
LONGEST, LINKS = 16, 6


def is_plain_branch(op: Op) -> bool:
    """Whether it is an `if` without a `break` or `continue`."""
    return op.kind == "prim::If" and not any(block.jumps for block in op.blocks)


def captured(block: Block) -> list[Var]:
    """The values that a block takes from outside."""
    own = {var for inner in block.nested() for var in inner.inputs}
    own.update(var for op in block.walk() for var in op.outputs)
    return [var for var in users(block) if var not in own and not var.is_constant]


def _chain(op: Op, links: int) -> list[tuple[Op, Block]] | None:
    """A chain of `links` nested branches, each paired with its side that holds the next.

    The last side must hold a further branch. Returns None if there is no such chain.
    """
    for side in reversed(op.blocks):
        if links == 1 and any(inner.kind == "prim::If" for inner in side.ops):
            return [(op, side)]
        goes_on = links > 1 and side.ops and side.ops[-1].kind == "prim::If"
        if goes_on and (rest := _chain(side.ops[-1], links - 1)):
            return [(op, side), *rest]
    return None


def _undefined(variables: list[Var]) -> list[Var]:
    return [Var(var.type, constant=UNDEFINED) for var in variables]


def _fresh(variables: list[Var], op: Op) -> list[Var]:
    return [Var(var.type, var.hint, op) for var in variables]


def _cut(chain: list[tuple[Op, Block]]) -> Op:
    """Moves the chain's last side into a new branch, to be inserted after the whole chain.

    The chain gains outputs: a flag for whether it reached that side, and the values that the side
    needs.
    """
    head, last = chain[0][0], chain[-1][1]
    results = last.outputs
    for (_, side), (inner, _) in reversed(list(itertools.pairwise(chain))):
        given = dict(zip(inner.outputs, results, strict=True))
        results = [resolved(var, given) for var in side.outputs]
    rest = Block([], last.ops, list(results))
    made = {var for _, side in chain[:-1] for op in side.ops for var in op.outputs}
    needed = [var for var in captured(rest) if var in made]
    last.ops, last.outputs = [], _undefined(last.outputs)
    final, passed = list(head.outputs), [constant(True), *needed]
    head.outputs = earlier = _fresh(final, head)
    for op, side in reversed(chain):
        for block in op.blocks:
            extra = passed if block is side else [constant(False), *_undefined(needed)]
            block.outputs = [*block.outputs, *extra]
        passed = [Var(BOOL, "goes_on", op), *_fresh(needed, op)]
        op.outputs = [*op.outputs, *passed]
    substitute(rest, dict(zip(needed, passed[1:], strict=True)))
    return Op("prim::If", passed[:1], final, [rest, Block([], [], earlier)], source=head.source)


def cut_chains(body: Block) -> None:
    """Cuts each long chain in the block. The remainder after a cut is cut again if still long."""
    pending = [body]
    while pending:
        block = pending.pop()
        position = 0
        while position < len(block.ops):
            op = block.ops[position]
            position += 1
            if is_plain_branch(op) and (chain := _chain(op, LONGEST)):
                block.ops.insert(position, _cut(chain[:LINKS]))
            pending += op.blocks
