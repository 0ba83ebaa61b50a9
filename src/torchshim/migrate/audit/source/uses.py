"""Following imports and assignments from `torch` to the functions that `torch.jit` lost."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torchshim.migrate.audit.source.namespace import Namespace
from torchshim.migrate.audit.source.scopes import (
    Binding,
    Place,
    bindings_at,
    inner_place,
    item_of,
    own_parts,
    parameters,
)

REMOVED = [
    "fork",
    "freeze",
    "interface",
    "load",
    "optimize_for_inference",
    "save",
    "script",
    "script_method",
    "set_fusion_strategy",
    "trace",
    "trace_module",
    "wait",
]
_FUNCTIONS = {f"torch.jit.{name}" for name in REMOVED}
_FOLLOWED = {"torch", "torch.jit", *_FUNCTIONS}
_OTHER = "other"
"""Stands for each value that is known to be none of those that are followed."""

_STAR_IMPORTS = {"torch.jit": [name for name in REMOVED if name != "script_method"]}
_IMPORTERS = "import_module", "importorskip"
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp

_NAMES = "|".join(REMOVED)
_NAME = re.compile(rf"\b(?:{_NAMES})\b".encode())
# Each use has the word `jit` somewhere, and not as in `@jit`, `jit(f)` or `jit.export`.
_JIT = re.compile(
    rf"jit\b(?<!\wjit)(?<!@triton\.jit)(?:\.(?:{_NAMES})\b|(?<!@jit)(?!\(|\.\w))".encode()
)


class Unit(NamedTuple):
    """A file or a cell that has been parsed."""

    tree: ast.Module
    text: str
    cell: int | None = None


def may_have_uses(code: bytes) -> bool:
    """A text search, far faster than parsing. False means that there is certainly no use."""
    return b"torch" in code and bool(_JIT.search(code) and _NAME.search(code))


def _followed(dotted: str) -> str:
    """A `torch` that is imported from another module is taken for the real one."""
    dotted = "torch" if dotted.endswith(".torch") else dotted
    return dotted if dotted in _FOLLOWED else _OTHER


class _Values:
    """What expressions may stand for. An empty set means that nothing is known."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._of_bindings: dict[Binding, set[str]] = {}

    def of_binding(self, binding: Binding) -> set[str]:
        if binding not in self._of_bindings:
            self._of_bindings[binding] = set()  # stops the recursion if aliases form a cycle
            if isinstance(binding.value, str):
                self._of_bindings[binding] = {_followed(binding.value)}
            elif binding.value:
                self._of_bindings[binding] = self.of(binding.value, binding.origin)
        return self._of_bindings[binding]

    def _of_any(self, bindings: Iterable[Binding]) -> set[str]:
        return {value for one in bindings for value in self.of_binding(one)}

    def _of_attribute(self, owner: ast.expr, name: str, place: Place) -> set[str]:
        if name != "jit" and name not in REMOVED:
            return set()
        return {_followed(f"{value}.{name}") for value in self.of(owner, place)}

    def of(self, node: ast.AST, place: Place) -> set[str]:
        match node:
            case ast.Name(name):
                # An unresolved `torch` may come from a star import, a fixture or a lazy importer.
                return self._of_any(bindings_at(name, place)) or {name} & {"torch"}
            case ast.Attribute(owner, name):
                stored = self._of_any(self._namespace.attribute_bindings(owner, name, place))
                return stored | self._of_attribute(owner, name, place) or {name} & {"torch"}
            case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name)), *_]):
                return self._of_attribute(owner, name, place)
            case ast.Call(ast.Name("__import__"), [ast.Constant(str(name)), *rest], keywords):
                has_list = len(rest) > 2 or any(word.arg == "fromlist" for word in keywords)
                return {_followed(name if has_list else name.partition(".")[0])}
            case ast.Call(
                ast.Name(called) | ast.Attribute(_, called), [ast.Constant(str(name)), *_]
            ) if called in _IMPORTERS:
                return {_followed(name)}
            case ast.Call(_, [ast.Constant("torch"), *_]):  # such as a lazy importer
                return {"torch"}
            case ast.Call(function):
                return self._of_any(self._namespace.results(function, place)) & _FOLLOWED
            case ast.NamedExpr(_, value):
                return self.of(value, place)
            case ast.Subscript(ast.Attribute(_, "modules"), ast.Constant(str(name))):
                return {_followed(name)}
            case ast.IfExp(_, first, second):
                return self.of(first, place) | self.of(second, place)
            case ast.BoolOp(_, operands):
                return {value for operand in operands for value in self.of(operand, place)}
        return set()


def _references(root: ast.AST, place: Place) -> Iterator[tuple[ast.expr, Place]]:
    """Each part of an expression that reads a variable or an attribute."""
    pending = [(root, place)]
    while pending:
        node, place = pending.pop()
        children = list(ast.iter_child_nodes(node))
        match node:
            case ast.Name(ctx=ast.Load()) | ast.Attribute(ctx=ast.Load()):
                yield node, place
            case ast.Call(ast.Name("getattr"), [_, _, *_]):
                yield node, place
            case ast.Lambda(arguments, body):
                pending.append((arguments, place))
                children, place = [body], inner_place(place, parameters(arguments))
            case _ if isinstance(node, _COMPREHENSIONS):
                names = {
                    part.id: item_of(loop.iter) if part is loop.target else None
                    for loop in node.generators
                    for part in ast.walk(loop.target)
                    if isinstance(part, ast.Name)
                }
                place = inner_place(place, names)
        pending += ((child, place) for child in children)


def _uses_in(statement: ast.AST, place: Place, values: _Values) -> Iterator[tuple[int, int, str]]:
    """The line, column and function of each use in a statement, but not in nested statements."""
    if isinstance(statement, ast.ImportFrom):
        if statement.module == "torch.jit" and not statement.level:
            for alias in statement.names:
                if alias.name in REMOVED:
                    yield alias.lineno, alias.col_offset, f"torch.jit.{alias.name}"
        return
    for part in own_parts(statement):
        for node, inner in _references(part, place):
            for name in sorted(values.of(node, inner) & _FUNCTIONS):
                # Where a chain of attributes spans lines, the function's name is on the last.
                end = node.args[1] if isinstance(node, ast.Call) else node
                yield end.end_lineno or end.lineno, end.end_col_offset or 0, name


def _lines_with(pattern: re.Pattern[str], text: str) -> list[int]:
    lines, line, position = [], 1, 0
    for found in pattern.finditer(text):
        if not text[found.start() - 1 : found.start()].isalnum():
            line += text.count("\n", position, position := found.start())
            lines.append(line)
    return lines


def _pattern_of(aliases: set[str], functions: set[str]) -> re.Pattern[str]:
    """Matches mentions of the names, except those like `torch.nn` that cannot lead to a use."""
    modules = rf"(?:{'|'.join(sorted(aliases))})\b(?!\.(?!(?:jit|{_NAMES})\b)\w)"
    return re.compile("|".join([modules, *(rf"{name}\b" for name in sorted(functions))]))


def find_uses(units: Sequence[Unit]) -> list[dict[str, int | str]]:
    """Finds the uses in units that share their variables, as the cells of a notebook do.

    Visiting every statement would take several times as long as parsing. So only those that mention
    an alias are visited, again and again until no new alias turns up.
    """
    aliases, functions, known = {"torch", "jit"}, set[str](), 0
    while len(aliases) + len(functions) > known:
        known, pattern = len(aliases) + len(functions), _pattern_of(aliases, functions)
        values = _Values(namespace := Namespace(_STAR_IMPORTS))
        placed = [namespace.add(tree, _lines_with(pattern, text), text) for tree, text, _ in units]
        for name, binding in namespace.bound:
            if followed := values.of_binding(binding) & _FOLLOWED:
                word = name.rpartition(".")[2].removesuffix("()")
                (functions if followed & _FUNCTIONS else aliases).add(word)
    uses: list[dict[str, int | str]] = []
    for unit, statements in zip(units, placed, strict=True):
        found = sorted(use for node, place in statements for use in _uses_in(node, place, values))
        cell = {} if unit.cell is None else {"cell": unit.cell}
        uses += ({**cell, "line": line, "name": name} for line, _, name in found)
    return uses
