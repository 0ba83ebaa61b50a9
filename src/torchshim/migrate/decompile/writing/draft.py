"""A function's statements while they are being tidied, with what is known about them."""

from __future__ import annotations

import ast
import collections
from collections.abc import Iterator
from dataclasses import dataclass, field

from torchshim.migrate.decompile.ir import Effect, Op, Type


@dataclass
class Local:
    """A local variable. `hint` is the author's name for it, and `fallback` a descriptive one.

    A local that `is_merged` is assigned in several places. One with a `fixed` name is a parameter.
    """

    type: Type
    hint: str = ""
    fallback: str = ""
    is_merged: bool = False
    fixed: str = ""

    @property
    def kind(self) -> str:
        return self.type.kind


@dataclass
class Draft:
    """A statement without an entry in `effects` may do anything. Nothing moves past a barrier."""

    locals: dict[str, Local] = field(default_factory=dict)
    effects: dict[ast.stmt, Effect] = field(default_factory=dict)
    barriers: set[ast.stmt] = field(default_factory=set)
    assertions: set[ast.stmt] = field(default_factory=set)
    ordered: set[ast.expr] = field(default_factory=set)
    """Comparisons that cannot involve NaN, so that `not a < b` is `a >= b`."""
    numeric: set[ast.stmt] = field(default_factory=set)
    """Assignments of a number or string to an attribute."""
    tensor_calls: set[ast.AST] = field(default_factory=set)
    origins: dict[ast.stmt, Op] = field(default_factory=dict)
    """The operator of each statement that has a body."""
    kinds: dict[ast.expr, str] = field(default_factory=dict)
    declared: dict[ast.expr, Type] = field(default_factory=dict)
    """The values that do not show their type, such as `[]`."""
    widened: dict[ast.stmt, Type] = field(default_factory=dict)
    """The assignments of a value to a place of a wider type, such as an optional one."""
    apart: set[tuple[str, str]] = field(default_factory=set)
    """The target and source of each copy whose two sides need names of their own."""
    is_traced: bool = False
    has_guesses: bool = False
    reads: collections.Counter[str] = field(default_factory=collections.Counter)

    def new_local(self, local: Local) -> str:
        identifier = f"%{len(self.locals)}"
        self.locals[identifier] = local
        return identifier

    def effect(self, statement: ast.stmt) -> Effect:
        return self.effects.get(statement, Effect.WRITES)


def local_names(node: ast.AST) -> list[ast.Name]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Name) and each.id[0] == "%"]


def assigned(statement: ast.stmt) -> str | None:
    """The local that a statement assigns, if that is all that it assigns."""
    if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
        return statement.targets[0].id
    return None


def assigned_names(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.Assign([target]) | ast.For(target) | ast.AnnAssign(target):
            targets = target.elts if isinstance(target, ast.Tuple) else [target]
            return {each.id for each in targets if isinstance(each, ast.Name)}
    return set()


def bodies(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    if isinstance(statement, (ast.If, ast.For, ast.While, ast.With)):
        yield statement.body
    if isinstance(statement, ast.If):
        yield statement.orelse


def parts(statement: ast.stmt) -> tuple[list[ast.Name], list[ast.Name]]:
    """The locals that a statement assigns and those that it reads, without its bodies."""
    targets: list[ast.expr] = []
    sources: list[ast.AST]
    match statement:
        case ast.Assign([ast.Tuple(items)], value):
            targets = [item for item in items if isinstance(item, ast.Name)]
            sources = [*(item for item in items if item not in targets), value]
        case ast.Assign([ast.Name() as target], value) | ast.For(target, value):
            targets, sources = [target], [value]
        case ast.If(test) | ast.While(test):
            sources = [test]
        case ast.With([item]):
            targets, sources = (
                [item.optional_vars] if item.optional_vars else [],
                [item.context_expr],
            )
        case _:
            sources = [statement]
    return [n for t in targets for n in local_names(t)], [
        n for s in sources for n in local_names(s)
    ]


def all_statements(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in statements:
        yield statement
        for body in bodies(statement):
            yield from all_statements(body)


def leaves_block(statements: list[ast.stmt]) -> bool:
    return bool(statements) and isinstance(
        statements[-1], (ast.Return, ast.Raise, ast.Break, ast.Continue)
    )
