"""A trace calls each method from one place, so what is known there holds inside the method."""

from __future__ import annotations

import collections

from torchshim.migrate.decompile.ir import Function, Op, Program


def private_callees(program: Program) -> dict[Op, Function]:
    """The traced method of each call, in a trace, that is the only way to reach it."""
    calls: dict[Function, list[tuple[Function, Op]]] = collections.defaultdict(list)
    for caller in program.functions:
        for op in caller.body.walk():
            for callee in program.callees(op):
                calls[callee].append((caller, op))
    return {
        op: callee
        for callee, ((caller, op), *others) in calls.items()
        if callee.is_traced and caller.is_traced and not others
        if not callee.defaults and op.kind == "prim::CallMethod"
        if callee.owner is not program.root.cls and len(program.callees(op)) == 1
    }


def outermost_traces(program: Program, private: dict[Op, Function]) -> list[Function]:
    inner = set(private.values())
    return [each for each in program.functions if each.is_traced and each not in inner]
