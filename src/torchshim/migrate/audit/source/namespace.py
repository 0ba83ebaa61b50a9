"""What the statements of a file bind: variables, attributes and the results of functions."""

from __future__ import annotations

import ast
import bisect
import collections
import itertools
from collections.abc import Iterator, Mapping

from torchshim.migrate.audit.source.scopes import (
    Binding,
    Place,
    Scope,
    bindings_at,
    inner_place,
    item_of,
    own_parts,
    parameters,
)

_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
_SUITES = "body", "handlers", "orelse", "finalbody", "cases"


def _holder(owner: ast.expr, place: Place) -> str:
    """The name under which an object's attributes are kept. For `self`, it is the class's."""
    match owner:
        case ast.Call(ast.Name(name)) if name not in ("super", "type"):
            return name
        case ast.Call(ast.Name()) | ast.Attribute(_, "__class__"):
            name = ""
        case ast.Name(name):
            pass
        case _:
            return ""
    scope = place.scope
    while scope.outer:
        if scope.method_of and isinstance(method := scope.definition, _FUNCTIONS):
            receivers = [*method.args.posonlyargs, *method.args.args][:1]
            if name in ("", *(receiver.arg for receiver in receivers)):
                return scope.method_of
        scope = scope.outer.scope
    return name


def _reachable(edges: Mapping[str, set[str]], starts: set[str]) -> set[str]:
    found, latest = set(starts), starts
    while latest := {end for start in latest for end in edges.get(start, ())} - found:
        found |= latest
    return found


def _spans(node: ast.stmt | ast.excepthandler | ast.match_case, lines: list[int]) -> bool:
    """Whether the node covers any of the lines, which must be sorted."""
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
        self._bases = collections.defaultdict[str, set[str]](set)
        self._subclasses = collections.defaultdict[str, set[str]](set)
        self._numbers = itertools.count()

    def add(self, tree: ast.Module, lines: list[int], text: str) -> list[tuple[ast.AST, Place]]:
        """Gives each statement and clause that spans one of the lines, and notes what it binds."""
        placed, may_have_walrus = [], ":=" in text
        for statement in tree.body:
            self._note_bases(statement)
        # A chain of `elif` nests deeper than Python may recurse.
        pending: list[tuple[ast.AST, Scope, tuple[int, ...]]]
        pending = [(node, self._module, ()) for node in reversed(tree.body) if _spans(node, lines)]
        while pending:
            node, scope, branches = pending.pop()
            if may_have_walrus:
                self._note_walruses(node, scope, branches)
            place = Place(scope, branches, next(self._numbers))
            placed.append((node, place))
            self._note(node, place)
            if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
                names = parameters(node.args) if isinstance(node, _FUNCTIONS) else {}
                after = place._replace(order=next(self._numbers))
                scope = inner_place(after, names, node).scope
                self.bound += ((name, scope.bindings[name][0]) for name in names if names[name])
                self._note_bases(node)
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

    def attribute_bindings(self, owner: ast.expr, name: str, place: Place) -> Iterator[Binding]:
        """`self.jit` may be set by the class, a subclass, or a base of either, in any order."""
        holder = _holder(owner, place)
        if holder not in self._bases:
            yield from bindings_at(f"{holder}.{name}", place)
            return
        for cls in _reachable(self._bases, _reachable(self._subclasses, {holder})):
            yield from self._module.bindings.get(f"{cls}.{name}", [])

    def results(self, function: ast.expr, place: Place) -> Iterator[Binding]:
        """What a function or method of this file returns."""
        match function:
            case ast.Name(name):
                yield from self._module.bindings.get(f".{name}()", [])
            case ast.Attribute(owner, name):
                yield from self.attribute_bindings(owner, f"{name}()", place)

    def _note_bases(self, node: ast.AST) -> None:
        if isinstance(node, ast.ClassDef):
            bases = [base.value if isinstance(base, ast.Subscript) else base for base in node.bases]
            self._bases[node.name].update(base.id for base in bases if isinstance(base, ast.Name))
            for base in self._bases[node.name]:
                self._subclasses[base].add(node.name)

    def _note_walruses(self, node: ast.AST, scope: Scope, branches: tuple[int, ...]) -> None:
        """Each counts as an assignment that may have run just before its statement."""
        walks = (ast.walk(part) for part in own_parts(node))
        for part in itertools.chain.from_iterable(walks):
            if isinstance(part, ast.NamedExpr):
                order = next(self._numbers)
                self._assign(part.target, part.value, Place(scope, (*branches, order), order))

    def _bind(self, name: str, value: ast.expr | str | None, place: Place) -> None:
        owner = self._module if "." in name else place.scope.declared.get(name, place.scope)
        owner.bindings.setdefault(name, []).append(binding := Binding(place, value, place))
        self.bound.append((name, binding))
        if isinstance(cls := owner.definition, ast.ClassDef):
            self._module.bindings.setdefault(f"{cls.name}.{name}", []).append(binding)

    def _assign(self, target: ast.expr | None, value: ast.expr | None, place: Place) -> None:
        match target:
            case ast.Name(name):
                self._bind(name, value, place)
            case ast.Attribute(owner, name) if holder := _holder(owner, place):
                self._bind(f"{holder}.{name}", value, place)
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
            self._assign(node.target, item_of(node.iter), place)

    def _note_result(self, value: ast.expr, place: Place) -> None:
        if function := place.scope.definition:
            is_property = any("property" in ast.unparse(one) for one in function.decorator_list)
            name = function.name if is_property else f"{function.name}()"
            self._bind(f"{place.scope.method_of}.{name}", value, place)

    def _note(self, node: ast.AST, place: Place) -> None:
        match node:
            case ast.Assign(targets, value):
                for target in targets:
                    self._assign(target, value, place)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, value, place)
            case ast.Return(ast.expr() as value):
                self._note_result(value, place)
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
