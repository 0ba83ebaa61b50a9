"""Writes a function's control flow as plain statements, for later steps to tidy.

Each value gets a local of its own. A value that a branch or loop merges is assigned by a copy on
each path.
"""

from __future__ import annotations

import ast
import builtins
from collections.abc import Sequence

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.analyses.effects import effect_of
from torchshim.migrate.decompile.ir import UNDEFINED, Block, Effect, Iteration, Op, Raise, Var
from torchshim.migrate.decompile.writing.declarations import is_wide
from torchshim.migrate.decompile.writing.operations import Operations


def _target(items: Sequence[ast.expr], is_numbered: bool = False) -> ast.expr:
    parts = [items[0], _target(items[1:])] if is_numbered else list(items)
    return syntax.clone(parts[0] if len(parts) == 1 else ast.Tuple(parts, ast.Store()))


class Lowering:
    def __init__(self, operations: Operations) -> None:
        self.operations, self.draft = operations, operations.draft
        self.read, self.declare = operations.read, operations.declare
        self.loops: list[Op] = []
        self.blocks: list[Block] = []

    def block(self, block: Block) -> list[ast.stmt]:
        statements: list[ast.stmt] = []
        enclosing: list[list[ast.stmt]] = []
        self.blocks.append(block)
        for op in block.ops:
            if op.kind == "prim::Enter":
                (entered,) = op.outputs
                target = self.declare(entered) if self.operations.readers[entered] else None
                scope = ast.With([ast.withitem(self.read(op.inputs[0]), target)], [], lineno=0)
                statements.append(scope)
                self.draft.origins[scope] = op
                enclosing.append(statements)
                statements = scope.body
            elif op.kind == "prim::Exit":
                statements = enclosing.pop()
            else:
                statements += self.statements(op)
                self.draft.origins.update({statements[-1]: op} if op.blocks else {})
        self.blocks.pop()
        return enclosing[0] if enclosing else statements

    def statements(self, op: Op) -> list[ast.stmt]:
        match op.kind:
            case "prim::If":
                return [self.branch(op)]
            case "py::loop":
                return self.loop(op)
            case "py::continue" | "py::break":
                return self.jump(op)
            case "py::return":
                is_bare = (
                    op.inputs[0].is_constant and self.operations.function.result.kind == "None"
                )
                return [ast.Return(None if is_bare else self.read(op.inputs[0]))]
        return [self.raising(op)] if isinstance(op, Raise) else self.operations.statements(op)

    def raising(self, op: Raise) -> ast.stmt:
        name, (message,), known = op.name, op.inputs, getattr(builtins, op.name, None)
        is_builtin = isinstance(known, type) and issubclass(known, BaseException)
        cls = syntax.name(name) if is_builtin else self.operations.values.exception(name)
        error = cls if message.equals("") else syntax.call(cls, [self.read(message)])
        statement = ast.Raise(error, None)
        if op.is_assert:
            self.draft.assertions.add(statement)
        return statement

    def copy(self, target: ast.expr, value: ast.expr) -> ast.stmt:
        statement = syntax.assign(target, value)
        self.draft.effects[statement] = Effect.NONE
        return statement

    def merge(self, target: Var, source: Var, block: Block | None = None) -> ast.stmt:
        """A copy, at the end of `block` if that is given, into a local that has several values."""
        statement = self.copy(self.read(target), value := self.read(source))
        if source.constant is UNDEFINED and target.type.kind != "Optional":
            self.draft.declared[value] = target.type
        elif self.widens(target, source, block):
            self.draft.widened[statement] = target.type
        return statement

    def widens(self, target: Var, source: Var, block: Block | None) -> bool:
        """Whether the copy widens the type.

        TorchScript lets no inner block widen a variable, so a source from outside `block` is made
        to keep a separate name.
        """
        if not is_wide(target.type) or (target.type == source.type and not source.is_constant):
            return False
        sides = self.read(target), self.read(source)
        if block is None or source.op not in block.ops:
            self.draft.apart.add((getattr(sides[0], "id", ""), getattr(sides[1], "id", "")))
        return True

    def branch(self, op: Op) -> ast.stmt:
        for var in op.outputs:
            self.declare(var, is_merged=True)
        branches = [self.block(block) for block in op.blocks]
        for block, statements in zip(op.blocks, branches, strict=True):
            for result, given in zip(
                op.outputs, () if block.exits else block.outputs, strict=False
            ):
                statements.append(self.merge(result, given, block))
        statement = ast.If(self.read(op.inputs[0]), *branches)
        self.draft.effects[statement] = effect_of(op)
        return statement

    def assign_at_once(self, targets: list[Var], sources: list[Var]) -> list[ast.stmt]:
        for target, source in zip(targets, sources, strict=True):
            self.widens(target, source, self.blocks[-1])
        pairs = [
            (self.read(target), self.read(source))
            for target, source in zip(targets, sources, strict=True)
            if source.constant is not UNDEFINED
        ]
        pairs = [pair for pair in pairs if ast.dump(pair[0]) != ast.dump(pair[1])]
        names = {ast.dump(target) for target, _ in pairs}
        if any(ast.dump(node) in names for _, source in pairs for node in ast.walk(source)):
            left, right = (ast.Tuple(list(side), ast.Load()) for side in zip(*pairs, strict=True))
            pairs = [(left, right)]
        statements = [self.copy(*pair) for pair in pairs]
        self.draft.barriers.update(statements)
        return statements

    def loop(self, op: Op) -> list[ast.stmt]:
        body, (head, *initial) = op.blocks[0], op.inputs
        names = {var: self.declare(var, is_merged=True) for var in body.inputs}
        items = list(names.values())[: len(names) - len(initial)]
        before, source = [], op.head
        # A loop over a container of layers runs at least once.
        may_be_empty = not (isinstance(source, Iteration) and source.inputs[0].type.cls)
        for first, inner, final in zip(initial, op.carried, op.outputs, strict=True):
            if first.constant is not UNDEFINED or may_be_empty:
                before.append(self.merge(inner, first))
            self.operations.expressions[final] = names[inner]
            self.draft.locals[names[inner].id].hint = final.hint or inner.hint
        self.loops.append(op)
        statements = self.block(body)
        self.loops.pop()
        if source is not None:
            target = _target(
                items, isinstance(source, Iteration) and source.first_index is not None
            )
            return [*before, ast.For(target, self.read(head), statements, [], lineno=0)]
        if head.equals(True):
            return [*before, ast.While(ast.Constant(True), statements, [])]
        going = body.inputs[0]
        before.append(self.copy(self.read(going), self.read(head)))
        return [*before, ast.While(self.read(going), statements, [])]

    def jump(self, op: Op) -> list[ast.stmt]:
        loop = self.loops[-1]
        targets, sources = loop.carried, op.carried
        if op.kind == "py::break":
            return [*self.assign_at_once(targets, sources), ast.Break()]
        going = op.inputs[0]
        if loop.head is None and not loop.inputs[0].equals(True):
            condition = loop.blocks[0].inputs[0]
            return [*self.assign_at_once([condition, *targets], [going, *sources]), ast.Continue()]
        if going.equals(True):
            return [*self.assign_at_once(targets, sources), ast.Continue()]
        # The condition may be one of the values that are about to change.
        self.declare(saved := Var(going.type), is_merged=True)
        statements = self.assign_at_once([saved, *targets], [going, *sources])
        return [*statements, ast.If(self.read(saved), [], [ast.Break()]), ast.Continue()]
