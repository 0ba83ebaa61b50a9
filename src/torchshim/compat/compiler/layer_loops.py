"""Unrolls loops over a slice of layers, which torch's compiler cannot compile."""

from __future__ import annotations

import ast
from typing import Any

from torch import nn

from torchshim.compat.compiler.scope import Scope, expression, put_at, statement
from torchshim.migrate.decompile import syntax


class _Substitution(ast.NodeTransformer):
    def __init__(self, values: dict[str, ast.expr]) -> None:
        self._values = values

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_known = node.id in self._values and isinstance(node.ctx, ast.Load)
        return syntax.clone(self._values[node.id]) if is_known else node


def _members(container: ast.expr, scope: Scope) -> list[ast.expr] | None:
    layer: Any = scope.layer_at(container)
    # A compiled layer has the class of its source only in its type.
    cls = getattr(getattr(layer, "_concrete_type", None), "py_class", type(layer))
    if not issubclass(cls, (nn.Sequential, nn.ModuleList, nn.ParameterList)):
        return None
    slots = layer._parameters if issubclass(cls, nn.ParameterList) else layer._modules
    names = [name for name, _ in slots.items()]
    return [expression(f"getattr(_0, {name!r})", container, container) for name in names]


def _items(source: ast.expr, scope: Scope) -> list[Any] | None:
    """The items of a loop over layers, as expressions or tuples of them. None for other loops."""
    match source:
        case ast.Subscript(container, ast.Slice(lower, upper, step)):
            try:
                bounds = [ast.literal_eval(x) if x else None for x in (lower, upper, step)]
            except ValueError:
                return None
            return (members := _members(container, scope)) and members[slice(*bounds)]
        case ast.Call(ast.Name("zip"), sources, []):
            columns = [_items(each, scope) for each in sources]
            return None if None in columns else list(zip(*columns, strict=False))
        case ast.Call(ast.Name("enumerate"), [inner, *start], []):
            items, first = _items(inner, scope), getattr(start[0], "value", None) if start else 0
            if items is None or not isinstance(first, int):
                return None
            return [(expression(str(i), source), item) for i, item in enumerate(items, first)]
    return _members(source, scope)


def _bound(target: ast.expr, item: Any) -> dict[str, ast.expr]:
    """Raises ValueError unless each name gets one layer or number."""
    if isinstance(target, ast.Name) and isinstance(item, ast.expr):
        return {target.id: item}
    if not (isinstance(target, ast.Tuple) and isinstance(item, tuple)):
        raise ValueError
    return {k: v for pair in zip(target.elts, item, strict=True) for k, v in _bound(*pair).items()}


def _rounds(
    loop: ast.AST, target: ast.expr, source: ast.expr, scope: Scope
) -> list[dict[str, ast.expr]] | None:
    """The loop variables' values in each iteration, or None if the loop is not to be unrolled.

    A loop is unrolled only if it, or a loop inside it, iterates over a slice.
    """
    inner = [each.iter for each in ast.walk(loop) if isinstance(each, (ast.For, ast.comprehension))]
    has_slice = any(isinstance(node, ast.Slice) for each in inner for node in ast.walk(each))
    has_jump = any(isinstance(node, (ast.Break, ast.Continue)) for node in ast.walk(loop))
    if has_jump or not has_slice or (items := _items(source, scope)) is None:
        return None
    try:
        return [_bound(target, item) for item in items]
    except ValueError:
        return None


def unrolled_loop(loop: ast.For, scope: Scope) -> list[ast.stmt] | None:
    rounds = None if loop.orelse else _rounds(loop, loop.target, loop.iter, scope)
    nodes = (node for each in loop.body for node in ast.walk(each) if isinstance(node, ast.Name))
    stored = {node.id for node in nodes if not isinstance(node.ctx, ast.Load)}
    if rounds is None:
        return None
    result = [statement("pass", loop)]
    for values in rounds:
        result += [statement(f"{name} = _0", loop, value) for name, value in values.items()]
        fixed = _Substitution({name: values[name] for name in values.keys() - stored})
        result += [fixed.visit(syntax.clone(each)) for each in loop.body]
    return result


def unrolled_list(node: ast.ListComp, scope: Scope) -> ast.expr | None:
    loop, *others = node.generators
    rounds = None if others or loop.ifs else _rounds(node, loop.target, loop.iter, scope)
    if rounds is None:
        return None
    items = [_Substitution(values).visit(syntax.clone(node.elt)) for values in rounds]
    return put_at(ast.List(items, ast.Load()), node)
