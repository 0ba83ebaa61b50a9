"""Moves each value that is read once into the statement that reads it, where that is safe.

A value that reads tensors, containers or attributes never moves past a statement that may change
one. A value that changes one never moves past any such read or change.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.ir import Effect
from torchshim.migrate.decompile.writing.draft import Draft, assigned

_WIDTH = 72
_ALWAYS_SHORT = 24
_WIDEST_LITERAL = 200


class _Place(NamedTuple):
    """A field of a node, or an item of that field."""

    node: ast.AST
    field: str
    position: int | None = None

    def get(self) -> object:
        part = getattr(self.node, self.field, None)
        return part if self.position is None or part is None else part[self.position]

    def set(self, value: ast.expr) -> None:
        if self.position is None:
            setattr(self.node, self.field, value)
        else:
            getattr(self.node, self.field)[self.position] = value


class _Slot(NamedTuple):
    """A local in a statement. TorchScript evaluates one that `is_repeated` twice."""

    name: str
    place: _Place
    in_text: bool
    is_repeated: bool


def _evaluated_fields(node: ast.AST) -> tuple[str, ...]:
    match node:
        case ast.Assign([ast.Name() | ast.Tuple()]):
            return ("value",)
        case ast.Assign():
            return "value", "targets"
        case ast.If() | ast.IfExp():
            return ("test",)
        case ast.For() | ast.comprehension():
            return ("iter",)
        case ast.With():
            return ("items",)
        case ast.withitem():
            return ("context_expr",)
        case ast.ListComp() | ast.DictComp():
            return ("generators",)
        case ast.While():
            return ()
    return node._fields


def _evaluated(node: ast.AST) -> Iterator[_Place]:
    """The parts of a node that Python evaluates exactly once, in that order."""
    if isinstance(node, ast.BoolOp):
        yield _Place(node, "values", 0)
    elif isinstance(node, ast.Dict):
        yield from (_Place(node, side, i) for i in range(len(node.keys)) for side in node._fields)
    else:
        for field in _evaluated_fields(node):
            part = getattr(node, field, None)
            positions = range(len(part)) if isinstance(part, list) else [None]
            yield from (_Place(node, field, position) for position in positions)


def _slots(node: ast.AST, in_text: bool = False, is_repeated: bool = False) -> Iterator[_Slot]:
    for place in _evaluated(node):
        part = place.get()
        is_dividend = place.field == "left" and isinstance(getattr(node, "op", None), ast.Mod)
        repeats = is_repeated or is_dividend or place.field == "slice"
        if isinstance(part, ast.Name) and part.id[0] == "%":
            yield _Slot(part.id, place, in_text, repeats)
        elif isinstance(part, ast.AST):
            yield from _slots(part, in_text or isinstance(part, ast.JoinedStr), repeats)


class Folder:
    """Takes the statements of one block in order."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.statements: list[ast.stmt | None] = []
        self.positions: dict[str, int] = {}
        self.ordered: list[int] = []
        """The positions of the statements that have an effect and have not been folded away."""
        self.last_write = self.last_barrier = -1

    def width(self, node: ast.AST) -> int:
        match node:
            case ast.If(test) | ast.While(test) | ast.For(_, test) | ast.With([ast.withitem(test)]):
                node = test
        locals_ = self.draft.locals
        names = (n.id for n in ast.walk(node) if isinstance(n, ast.Name) and n.id in locals_)
        text = ast.unparse(node) + (syntax.comment_on(node) if self.draft.has_guesses else "")
        return len(text) + sum(len(locals_[n].hint or "x_") - len(n) for n in names)

    def may_move(self, position: int, effect: Effect) -> bool:
        if position < self.last_barrier or effect == Effect.NONE:
            return position > self.last_barrier
        while self.ordered and self.statements[self.ordered[-1]] is None:
            self.ordered.pop()
        is_newest = self.ordered[-1] == position
        return is_newest or (effect == Effect.READS and position > self.last_write)

    def reads_well(self, slot: _Slot, value: ast.expr, user: ast.stmt) -> bool:
        local = self.draft.locals[slot.name]
        if isinstance(user, ast.AugAssign) and getattr(user.target, "id", None) == slot.name:
            return False
        if slot.in_text and any(
            isinstance(getattr(n, "value", None), str) for n in ast.walk(value)
        ):
            return False  # before Python 3.12, an f-string cannot hold every string
        whole = getattr(user, "value", None)
        # Only a variable or a result can be given a type.
        may_be_typed = isinstance(user, ast.Return) or assigned(user) is not None
        if value in self.draft.declared and not (may_be_typed and isinstance(whole, ast.Name)):
            return False
        if isinstance(user, (ast.Assign, ast.Return)) and isinstance(whole, ast.Name):
            target = self.draft.locals.get(assigned(user) or "")
            if target is not None and local.hint and target.hint not in ("", local.hint):
                return False
            if target is not None:
                target.hint = target.hint or local.hint
            return True
        if local.hint:
            return False
        width = self.width(value)
        is_literal = isinstance(value, (ast.List, ast.Tuple, ast.Dict, ast.JoinedStr))
        is_test = local.kind == "Bool" or isinstance(user, (ast.If, ast.For, ast.Raise, ast.With))
        is_needed_here = is_literal or is_test
        if is_needed_here and width <= _WIDEST_LITERAL:
            return True
        is_short = width <= _ALWAYS_SHORT and local.kind != "Tensor"
        is_short |= isinstance(value, ast.Attribute)
        return is_short or width + self.width(user) <= _WIDTH

    def add(self, statement: ast.stmt) -> None:
        draft = self.draft
        for slot in reversed(list(_slots(statement))):
            position = self.positions.get(slot.name)
            definition = None if position is None else self.statements[position]
            if position is None or not isinstance(definition, ast.Assign):
                continue
            effect = draft.effect(definition)
            # `x[i] += value` reads `x[i]` before it computes the value.
            reads_first = isinstance(statement, ast.AugAssign) and isinstance(
                statement.target, ast.Subscript
            )
            if (reads_first or slot.is_repeated) and effect == Effect.WRITES:
                continue
            if self.may_move(position, effect) and self.reads_well(
                slot, definition.value, statement
            ):
                slot.place.set(definition.value)
                self.statements[position] = None
                draft.effects[statement] = max(effect, draft.effect(statement))
        self.keep(statement)

    def keep(self, statement: ast.stmt) -> None:
        draft, position, name = self.draft, len(self.statements), assigned(statement)
        self.statements.append(statement)
        if name is not None and draft.reads[name] == 1 and not draft.locals[name].is_merged:
            self.positions[name] = position
        if draft.effect(statement) > Effect.NONE:
            self.ordered.append(position)
        if draft.effect(statement) == Effect.WRITES:
            self.last_write = position
        if statement in draft.barriers:
            self.last_barrier = position

    def result(self) -> list[ast.stmt]:
        return [statement for statement in self.statements if statement is not None]
