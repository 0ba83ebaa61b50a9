"""Python's scopes: which bindings of a name may be in force at a place in the code."""

from __future__ import annotations

import ast
import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
_SUITES = "body", "handlers", "orelse", "finalbody", "cases"


@dataclass(eq=False)
class Scope:
    outer: Place | None = None
    is_class: bool = False
    bindings: dict[str, list[Binding]] = field(default_factory=dict)
    declared: dict[str, Scope] = field(default_factory=dict)
    """The scope that owns each name that is declared `global` or `nonlocal` here."""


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


def parameters(arguments: ast.arguments) -> list[str]:
    return [node.arg for node in ast.iter_child_nodes(arguments) if isinstance(node, ast.arg)]


def inner_place(outer: Place, names: list[str], is_class: bool = False) -> Place:
    """The start of a new scope, in which the names have unknown values."""
    scope = Scope(outer, is_class)
    scope.bindings = {name: [Binding(Place(scope, (), -1), None)] for name in names}
    return Place(scope, outer.branches, outer.order)


def attribute_key(node: ast.Attribute) -> str:
    """An attribute such as `self.jit` counts as one variable of the whole file."""
    return f"{node.value.id}.{node.attr}" if isinstance(node.value, ast.Name) else ""


def bindings_at(name: str, place: Place) -> Iterator[Binding]:
    """Gives nothing for a name that the code never binds."""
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


def _spans(node: ast.stmt | ast.excepthandler | ast.match_case, lines: list[int]) -> bool:
    """The lines are sorted."""
    if isinstance(node, ast.match_case):
        return True
    first = (getattr(node, "decorator_list", None) or [node])[0].lineno
    index = bisect.bisect_left(lines, first)
    return index < len(lines) and lines[index] <= (node.end_lineno or first)


class Namespace:
    """The variables of one file, or of all the cells of a notebook."""

    def __init__(self, star_imports: dict[str, list[str]]) -> None:
        self.bound: list[tuple[str, Binding]] = []
        self._star_imports = star_imports
        self._module = Scope()
        self._numbers = itertools.count()

    def add(self, tree: ast.Module, lines: list[int]) -> list[tuple[ast.AST, Place]]:
        """Gives each statement and clause that spans one of the lines, and notes what it binds."""
        placed = []
        # A chain of `elif` nests deeper than Python may recurse.
        pending: list[tuple[ast.AST, Scope, tuple[int, ...]]]
        pending = [(node, self._module, ()) for node in reversed(tree.body) if _spans(node, lines)]
        while pending:
            node, scope, branches = pending.pop()
            place = Place(scope, branches, next(self._numbers))
            placed.append((node, place))
            self._note(node, place)
            if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
                names = parameters(node.args) if isinstance(node, _FUNCTIONS) else []
                after = place._replace(order=next(self._numbers))
                scope = inner_place(after, names, isinstance(node, ast.ClassDef)).scope
            elif not hasattr(node, "body") and not isinstance(node, ast.Match):
                continue
            always_runs = isinstance(node, (ast.With, ast.AsyncWith, ast.ClassDef))
            for name in reversed(_SUITES):
                if suite := getattr(node, name, None):
                    inner = branches if always_runs else (*branches, next(self._numbers))
                    self._note_clause(node, name, Place(scope, inner, place.order))
                    for child in (child for child in reversed(suite) if _spans(child, lines)):
                        is_choice = name in ("handlers", "cases")
                        own = (*branches, next(self._numbers)) if is_choice else inner
                        pending.append((child, scope, own))
        return placed

    def _bind(self, name: str, value: ast.expr | str | None, place: Place) -> None:
        owner = self._module if "." in name else place.scope.declared.get(name, place.scope)
        owner.bindings.setdefault(name, []).append(binding := Binding(place, value))
        self.bound.append((name, binding))

    def _assign(self, target: ast.expr | None, value: ast.expr | None, place: Place) -> None:
        match target:
            case ast.Name(name):
                self._bind(name, value, place)
            case ast.Attribute() if key := attribute_key(target):
                self._bind(key, value, place)
            case ast.Starred(inner):
                self._assign(inner, None, place)
            case ast.Tuple(targets) | ast.List(targets):
                values = value.elts if isinstance(value, (ast.Tuple, ast.List)) else []
                for index, inner in enumerate(targets):
                    self._assign(
                        inner, values[index] if len(values) == len(targets) else None, place
                    )

    def _note_clause(self, node: ast.AST, suite: str, place: Place) -> None:
        """A loop's variable is certain to be bound only in the loop's body."""
        if suite == "body" and isinstance(node, (ast.For, ast.AsyncFor)):
            self._assign(node.target, None, place)

    def _note(self, node: ast.AST, place: Place) -> None:
        match node:
            case ast.Assign(targets, value):
                for target in targets:
                    self._assign(target, value, place)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, value, place)
            case ast.With(items) | ast.AsyncWith(items):
                for item in items:
                    self._assign(item.optional_vars, None, place)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                self._bind(name, f"__main__.{name}()", place)
            case ast.ExceptHandler(_, str(name)):
                self._bind(name, None, place)
            case ast.match_case(pattern):
                for part in ast.walk(pattern):
                    if isinstance(part, (ast.MatchAs, ast.MatchStar)) and part.name:
                        self._bind(part.name, None, place)
            case ast.Import(aliases):
                for alias in aliases:
                    package = alias.name.partition(".")[0]
                    self._bind(
                        alias.asname or package, alias.name if alias.asname else package, place
                    )
            case ast.ImportFrom(module, aliases, level):
                module = "." * level + (module or "")
                for alias in aliases:
                    for name in (
                        self._star_imports.get(module, []) if alias.name == "*" else [alias.name]
                    ):
                        self._bind(alias.asname or name, f"{module}.{name}", place)
            case ast.Global(names) | ast.Nonlocal(names) if place.scope.outer:
                owner = self._module if isinstance(node, ast.Global) else place.scope.outer.scope
                place.scope.declared.update(dict.fromkeys(names, owner))
