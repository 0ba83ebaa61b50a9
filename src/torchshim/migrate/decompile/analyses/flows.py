"""Where a value goes unchanged: through branches, loops, calls and attributes."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from torchshim.migrate.decompile.ir import Function, Op, Program, Var


class Read(NamedTuple):
    """One position in an operator's inputs or a block's outputs."""

    variables: list[Var]
    position: int

    @property
    def var(self) -> Var:
        return self.variables[self.position]


class Attribute(NamedTuple):
    """Stands for the values of all attributes with one name."""

    name: str


Place = Var | Attribute | Function
"""A function stands for its results."""


def merges(op: Op) -> Iterator[tuple[Read | Var, Var]]:
    """Each source of each value that a branch or loop merges."""
    targets, sources = op.outputs, [block.outputs for block in op.blocks if op.kind == "prim::If"]
    if op.kind == "py::loop":
        targets, sources = op.carried, [op.inputs, *(jump.inputs for jump in op.blocks[0].jumps)]
        yield from zip(targets, op.outputs, strict=True)
    for given in sources:
        for position, target in enumerate(targets, len(given) - len(targets)):
            yield Read(given, position), target


def flows(program: Program, function: Function) -> Iterator[tuple[Read | Place, Place]]:
    """Pairs of a source and a place that gets its value."""
    if function.body.outputs:
        yield Read(function.body.outputs, 0), function
    for op in function.body.walk():
        yield from merges(op)
        if op.kind == "py::return":
            yield Read(op.inputs, 0), function
        elif op.kind == "prim::GetAttr":
            yield Attribute(op.name), op.outputs[0]
        elif op.kind == "prim::SetAttr":
            yield Read(op.inputs, 1), Attribute(op.name)
        for callee in program.callees(op):
            if len(callee.body.inputs) == len(op.inputs):
                yield callee, op.outputs[0]
                yield from ((Read(op.inputs, i), var) for i, var in enumerate(callee.body.inputs))


def reachable(
    edges: Mapping[Hashable, list[Hashable]],
    starts: Iterable[Hashable],
    barriers: Container[Hashable] = (),
) -> set[Hashable]:
    """All that one or more edges lead to from the starts, without passing a barrier."""
    found, pending = set[Hashable](), list(starts)
    while pending:
        fresh = {each for each in edges.get(pending.pop(), ()) if each not in barriers} - found
        found |= fresh
        pending += fresh
    return found


class Groups:
    """Disjoint sets (union-find)."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def find(self, member: Hashable) -> Hashable:
        while (parent := self._parents.get(member, member)) != member:
            self._parents[member] = self._parents.get(parent, parent)
            member = parent
        return member

    def join(self, leader: Hashable, other: Hashable) -> None:
        self._parents[self.find(other)] = self.find(leader)
