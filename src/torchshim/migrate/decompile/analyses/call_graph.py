"""Which functions call which."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

from torchshim.migrate.decompile.ir import Block, Function, Op, Program


def called_from(program: Program, blocks: Iterable[Block]) -> set[Function]:
    """All that the blocks may call, directly or not."""
    found, pending = set[Function](), list(blocks)
    while pending:
        fresh = {callee for op in pending.pop().walk() for callee in program.callees(op)} - found
        found |= fresh
        pending += [callee.body for callee in fresh]
    return found


def executed(program: Program, block: Block) -> Iterator[Op]:
    """The operators of a block, and of all that it may call."""
    bodies = (callee.body for callee in called_from(program, [block]))
    return (op for each in (block, *bodies) for op in each.walk())


def call_sites(program: Program) -> dict[Function, list[tuple[Function, Op]]]:
    """For each function, every call that may reach it, with the function that holds the call."""
    calls = collections.defaultdict(list)
    for caller in program.functions:
        for op in caller.body.walk():
            for callee in program.callees(op):
                calls[callee].append((caller, op))
    return calls


def private_callees(program: Program) -> dict[Op, Function]:
    """Maps each call in a trace to its traced method, if no other call reaches that method.

    What is known at such a call holds inside the method.
    """
    return {
        op: callee
        for callee, ((caller, op), *others) in call_sites(program).items()
        if callee.is_traced and caller.is_traced and not others
        if not callee.defaults and op.kind == "prim::CallMethod"
        if callee.owner is not program.root.cls and len(program.callees(op)) == 1
    }


def outermost_traces(program: Program, private: dict[Op, Function]) -> list[Function]:
    inner = set(private.values())
    return [each for each in program.functions if each.is_traced and each not in inner]
