"""What the names in one Python function stand for, and new syntax to put into that function."""

from __future__ import annotations

import ast
import builtins
import inspect
import math
from types import ModuleType
from typing import Any, TypeVar

import torch

from torchshim.compat.compiler import runtime
from torchshim.compat.compiler.diagnostics import REFUSAL
from torchshim.migrate.decompile import syntax

_Node = TypeVar("_Node", bound=ast.AST)
UNKNOWN: Any = object()
ADDED_GLOBALS = {"_torch_": torch, "_runtime_": runtime}
"""The names that rewritten code may use, whatever its own module imports."""
Marks = dict[str, set[str]]
"""By kind, the lines that `graph_checks` must look at once they are compiled."""


def put_at(node: _Node, origin: Any) -> _Node:
    """Gives a new node the start of `origin`, with a negative column to say that it has no text."""
    column = origin.col_offset
    vars(node).update(lineno=origin.lineno, col_offset=min(column, ~column))
    return node


def statement(text: str, origin: ast.AST, *parts: ast.expr) -> ast.stmt:
    """Parses `text` with `parts` for `_0`, `_1` and so on. Errors in it point to `origin`."""
    parsed = ast.parse(text).body[0]
    for node in ast.walk(parsed):
        put_at(node, origin)
    return syntax.clone(parsed, parts)


def expression(text: str, origin: ast.AST, *parts: ast.expr) -> ast.expr:
    parsed = statement(text, origin, *parts)
    assert isinstance(parsed, ast.Expr)
    return parsed.value


def placed(node: ast.expr, origin: ast.AST) -> ast.expr:
    """Gives the position of `origin` to each part of a new node that has none."""
    for each in ast.walk(node):
        if not hasattr(each, "lineno"):
            put_at(each, origin)
    return node


def refused(origin: ast.AST, reason: str) -> ast.expr:
    """An expression that fails with `reason` if compiled. A Python-only branch never is."""
    return put_at(ast.Name(REFUSAL + reason, ast.Load()), origin)


def _children(layer: Any) -> list[tuple[Any, Any]]:
    return [] if layer is None else list(layer._modules.items())


class Scope:
    """The names in one function of `layer`, whose children are already compiled."""

    def __init__(
        self, function: Any, definition: ast.FunctionDef, layer: Any, marks: Marks
    ) -> None:
        plain = inspect.unwrap(function)
        self.function, self._marks = plain, marks
        self._globals = {**vars(builtins), **plain.__globals__, **ADDED_GLOBALS}
        self._locals = {*plain.__code__.co_freevars}
        for node in ast.walk(definition):
            if isinstance(node, ast.arg):
                self._locals.add(node.arg)
            elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                self._locals.add(node.id)
        self.layer = layer

    def mark(self, kind: str, node: Any) -> None:
        code = self.function.__code__
        self._marks[kind].add(f"{code.co_filename}:{code.co_firstlineno + node.lineno - 1}")

    def meaning(self, node: ast.expr) -> Any:
        """The value of a global, or of a member of an imported module. Otherwise UNKNOWN."""
        if isinstance(node, ast.Name) and node.id not in self._locals:
            return self._globals.get(node.id, UNKNOWN)
        if isinstance(node, ast.Attribute):
            owner = self.meaning(node.value)
            if isinstance(owner, ModuleType):
                return getattr(owner, node.attr, UNKNOWN)
        return UNKNOWN

    def layer_at(self, node: ast.expr) -> Any:
        """The submodule that a path from `self` leads to, or None."""
        match node:
            case ast.Name("self"):
                return self.layer
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr"), [owner, ast.Constant(str(name))]
            ):
                return dict(_children(self.layer_at(owner))).get(name)
            case ast.Subscript(owner, ast.Constant(str(key) | int(key))):
                children = _children(self.layer_at(owner))
                return (dict(children) | dict(enumerate(child for _, child in children))).get(key)
        return None

    def new_local(self, stem: str) -> str:
        name = f"{stem}_{len(self._locals)}_"
        self._locals.add(name)
        return name

    def is_pure(self, node: ast.expr) -> bool:
        """Whether evaluating it twice does no harm."""
        for call in (each for each in ast.walk(node) if isinstance(each, ast.Call)):
            name = getattr(call.func, "attr", "")
            callee = self.meaning(call.func)
            is_method = callee is UNKNOWN and hasattr(torch.Tensor, name)
            is_known = (
                callee in (len, int, float, abs, min, max) or getattr(math, name, 0) is callee
            )
            if not (is_known or is_method) or name.endswith("_"):
                return False
        return True

    def remainder(self, origin: ast.AST, left: ast.expr, right: ast.expr) -> ast.expr:
        if self.is_pure(left):
            return expression("_0 % _1", origin, left, right)
        return expression("_torch_.ops.aten.remainder(_0, _1)", origin, left, right)

    def with_values(self, text: str, origin: ast.AST, *parts: ast.expr) -> ast.expr:
        """As `expression`, for a text that names a part twice. Each is still evaluated once.

        The compiler decides an `isinstance` from the types, and compiles only the side that it
        takes. So such a text can treat each type in its own way.
        """
        if all(map(self.is_pure, parts)):
            return expression(text, origin, *parts)
        names = [expression(self.new_local("value"), origin) for _ in parts]
        tuples = (placed(ast.Tuple(list(each), ast.Load()), origin) for each in (names, parts))
        body = expression(text, origin, *names)
        return expression("[_0 for _1 in [_2]][0]", origin, body, *tuples)
