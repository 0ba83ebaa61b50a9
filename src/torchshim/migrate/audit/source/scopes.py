"""Python's scopes: which bindings of a name may be in force at a place in the code."""

from __future__ import annotations

import ast
import bisect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass(eq=False)
class Scope:
    outer: Place | None = None
    definition: Definition | None = None
    bindings: dict[str, list[Binding]] = field(default_factory=dict)
    declared: dict[str, Scope] = field(default_factory=dict)
    """The scope that owns each name that is declared `global` or `nonlocal` here."""

    @property
    def is_class(self) -> bool:
        return isinstance(self.definition, ast.ClassDef)

    @property
    def method_of(self) -> str:
        """The name of the class in whose body it is defined, if there is one."""
        around = self.outer and self.outer.scope.definition
        return around.name if isinstance(around, ast.ClassDef) else ""


class Place(NamedTuple):
    scope: Scope
    branches: tuple[int, ...]
    """A number for each enclosing suite that may not run, the outermost first."""
    order: int


@dataclass(eq=False)
class Binding:
    place: Place
    value: ast.expr | str | None
    """An expression, or the dotted name that is imported or defined, or None if it is unknown."""
    origin: Place
    """Where the value is computed, which for a parameter's default is outside the function."""


def parameters(arguments: ast.arguments) -> dict[str, ast.expr | None]:
    """Each name with its default."""
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults: dict[ast.arg, ast.expr | None] = {
        **dict(zip(reversed(positional), reversed(arguments.defaults), strict=False)),
        **dict(zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)),
    }
    declared = (node for node in ast.iter_child_nodes(arguments) if isinstance(node, ast.arg))
    return {node.arg: defaults.get(node) for node in declared}


def item_of(iterable: ast.expr) -> ast.expr | None:
    """An expression that may be any of the items, if they are written out."""
    if isinstance(iterable, (ast.Tuple, ast.List, ast.Set)):
        return ast.BoolOp(ast.Or(), iterable.elts)
    return None


def own_parts(statement: ast.AST) -> Iterator[ast.AST]:
    """A statement's child nodes, without the statements and clauses nested in it."""
    nested = ast.stmt, ast.excepthandler, ast.match_case
    return (part for part in ast.iter_child_nodes(statement) if not isinstance(part, nested))


def inner_place(
    outer: Place, values: Mapping[str, ast.expr | None], definition: Definition | None = None
) -> Place:
    """The start of a new scope, with its first variables."""
    scope = Scope(outer, definition)
    start = Place(scope, (), -1)
    scope.bindings = {name: [Binding(start, value, outer)] for name, value in values.items()}
    return Place(scope, outer.branches, outer.order)


def bindings_at(name: str, place: Place) -> Iterator[Binding]:
    """The bindings that a name may have at this place. Empty if the code never binds it."""
    start, runs_later = place.scope, False
    while True:
        scope = place.scope
        bindings = scope.bindings.get(name, []) if scope is start or not scope.is_class else []
        earlier = bisect.bisect_left(bindings, place.order, key=lambda one: one.place.order)
        is_certain = False
        for index in reversed(range(earlier)):
            yield bindings[index]
            branches = bindings[index].place.branches
            if is_certain := place.branches[: len(branches)] == branches:
                break
        # A function may be called, a loop repeated or a cell run after any later binding.
        if runs_later or not (is_certain or scope.is_class):
            yield from bindings[earlier:]
        if is_certain or (bindings and not scope.is_class) or scope.outer is None:
            return
        runs_later |= not scope.is_class
        place = scope.outer
