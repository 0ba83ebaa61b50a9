"""What the passes share: finding uses, replacing values and copying blocks."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Hashable

import torch

from torchshim.migrate.decompile.ir import Block, EnumValue, Op, Type, Var

Replacements = dict[Var, Var]
Readers = dict[Var, list[Op | Block]]


def users(block: Block) -> Readers:
    """Each value's readers, once for each read. A block reads its outputs."""
    found: Readers = collections.defaultdict(list)
    for inner in block.nested():
        for op in inner.ops:
            for var in op.inputs:
                found[var.root or var].append(op)
        for var in inner.outputs:
            found[var.root or var].append(inner)
    return found


def resolved(var: Var, replacements: Replacements) -> Var:
    while var in replacements:
        var = replacements[var]
    if var.root is not None and var.root in replacements:
        return reached(resolved(var.root, replacements), var.path, var.type)
    return var


def reached(owner: Var, path: tuple[str, ...], type: Type) -> Var:
    """An attribute below `owner` or, without a path, `owner` itself under a narrower type."""
    if owner.is_constant and not path:
        return owner
    return Var(type, root=owner.root or owner, path=owner.path + path)


def substitute(block: Block, replacements: Replacements) -> None:
    for inner in block.nested() if replacements else ():
        for op in inner.ops:
            op.inputs = [resolved(var, replacements) for var in op.inputs]
        inner.outputs = [resolved(var, replacements) for var in inner.outputs]


def rewrite(block: Block, rule: Callable[[Op, Replacements], list[Op] | None]) -> bool:
    """Replaces each operator by what `rule` returns for it. None keeps the operator.

    The rule sees operators in order, inner blocks first. It may add to the replacements, which
    apply to all that follows. Returns whether it changed anything.
    """
    replacements: Replacements = {}
    changed = False

    def visit(inner: Block) -> None:
        nonlocal changed
        ops: list[Op] = []
        for op in inner.ops:
            op.inputs = [resolved(var, replacements) for var in op.inputs]
            for nested in op.blocks:
                visit(nested)
            instead = rule(op, replacements)
            changed |= instead is not None
            ops += [op] if instead is None else instead
        inner.ops = ops
        inner.outputs = [resolved(var, replacements) for var in inner.outputs]

    visit(block)
    substitute(block, replacements)
    return changed


def copy_of(block: Block, arguments: list[Var]) -> Block:
    """A copy that reads `arguments` in the place of the block's inputs."""
    twins: Replacements = dict(zip(block.inputs, arguments, strict=True))

    def declare(variables: list[Var]) -> list[Var]:
        twins.update((var, Var(var.type, var.hint)) for var in variables)
        return [twins[var] for var in variables]

    def copied(inner: Block, inputs: list[Var]) -> Block:
        ops = [
            dataclasses.replace(
                op,
                inputs=[resolved(var, twins) for var in op.inputs],
                blocks=[copied(nested, declare(nested.inputs)) for nested in op.blocks],
                outputs=declare(op.outputs),
            )
            for op in inner.ops
        ]
        return Block(inputs, ops, [resolved(var, twins) for var in inner.outputs])

    return copied(block, [])


def identity(var: Var) -> Hashable:
    """A key that is equal for two `Var`s only if they are certain to hold the same value."""
    if var.root is not None:
        return (var.root, var.path) if var.path else identity(var.root)
    return _constant_identity(var.constant) if var.is_constant else var


def _constant_identity(value: object) -> Hashable:
    if isinstance(value, Type):
        return value
    if isinstance(value, (list, tuple)):
        return type(value), *map(_constant_identity, value)
    is_plain = isinstance(value, (int, float, complex, str, type(None), torch.device, torch.dtype))
    return repr(value) if is_plain or isinstance(value, EnumValue) else id(value)


class Matching:
    """Compares two sequences of operators that may read different values from outside.

    For each such pair of values, `outside` gives one value that can replace both, or None.
    """

    def __init__(self, outside: Callable[[Var, Var], Var | None]) -> None:
        self.outside = outside
        self.twins: Replacements = {}
        self.edits: list[tuple[list[Var], int, Var]] = []

    def reads(self, first: list[Var], second: list[Var]) -> bool:
        for index, (ours, theirs) in enumerate(zip(first, second, strict=False)):
            if (ours.root or ours) in self.twins:
                twin = reached(self.twins[ours.root or ours], ours.path, ours.type)
                if identity(twin) != identity(theirs):
                    return False
            elif (common := self.outside(ours, theirs)) is None:
                return False
            else:
                self.edits.append((second, index, common))
        return len(first) == len(second)

    def declares(self, first: list[Var], second: list[Var]) -> bool:
        self.twins.update(zip(first, second, strict=False))
        return len(first) == len(second)

    def ops(self, first: list[Op], second: list[Op]) -> bool:
        return len(first) == len(second) and all(
            (ours.kind, ours.operator, ours.settings) == (its.kind, its.operator, its.settings)
            and (ours.kind != "prim::CallFunction" or ours.callees == its.callees)
            and self.reads(ours.inputs, its.inputs)
            and all(map(self.blocks, ours.blocks, its.blocks))
            and self.declares(ours.outputs, its.outputs)
            for ours, its in zip(first, second, strict=True)
        )

    def blocks(self, first: Block, second: Block) -> bool:
        return (
            self.declares(first.inputs, second.inputs)
            and self.ops(first.ops, second.ops)
            and self.reads(first.outputs, second.outputs)
        )

    def apply(self) -> None:
        """Makes the second sequence read the values that `outside` chose."""
        for variables, index, common in self.edits:
            variables[index] = common
