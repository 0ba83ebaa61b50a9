"""The things that `model.py` defines at its top level, before they have their final names."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from torchshim.migrate.decompile import syntax


@dataclass
class Symbol:
    wanted_name: str
    statements: list[ast.stmt] = field(default_factory=list)


class Symbols:
    """`defined` lists each symbol, by its provisional id, after those that it needs."""

    def __init__(self) -> None:
        self._ids: dict[Hashable, str] = {}
        self._wanted: dict[str, str] = {}
        self.defined: dict[str, Symbol] = {}

    def reference(
        self, key: Hashable, wanted_name: str, define: Callable[[str], list[ast.stmt]]
    ) -> ast.Name:
        """The name of a symbol. On first use, `define` writes it under the id that it is given."""
        if key not in self._ids:
            identifier = self._ids[key] = f"@{len(self._ids)}"
            self._wanted[identifier] = wanted_name
            self.defined[identifier] = Symbol(wanted_name, define(identifier))
        return syntax.name(self._ids[key])

    def wanted_name(self, identifier: str) -> str:
        return self._wanted.get(identifier, identifier)


def signature(names: list[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def class_definition(name: str, base: str | None, body: list[ast.stmt]) -> ast.stmt:
    definition = syntax.statement(f"class _({base or ''}): pass")
    assert isinstance(definition, ast.ClassDef)
    definition.name, definition.body = name, body or [ast.Pass()]
    return definition


def function_definition(
    name: str, arguments: ast.arguments, body: list[ast.stmt], returns: ast.expr | None = None
) -> ast.FunctionDef:
    definition = syntax.statement("def _(): pass")
    assert isinstance(definition, ast.FunctionDef)
    definition.name, definition.args, definition.returns = name, arguments, returns
    definition.body = body or [ast.Pass()]
    return definition
