"""Type annotations, in the spelling that torch's compiler reads."""

from __future__ import annotations

import ast

import torch

from torchshim.compat.compiler.scope import Scope, expression, placed, put_at

# In a script class, the compiler finds these only by its own names for them.
_NAMES: dict[type, str] = {torch.device: "Device", torch.Tensor: "Tensor"}
_NAMES |= dict.fromkeys((torch.dtype, torch.layout, torch.memory_format, torch.qscheme), "int")
_GENERICS = {list: "List", dict: "Dict", tuple: "Tuple"}


def alternatives(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
        return alternatives(node.left) + alternatives(node.right)
    return [node]


def _generic(name: str, items: list[ast.expr], origin: ast.expr) -> ast.expr:
    inside = items[0] if len(items) == 1 else placed(ast.Tuple(items, ast.Load()), origin)
    return expression(f"{name}[_0]", origin, inside)


def _respelled(node: ast.expr, scope: Scope) -> ast.expr:
    match node:
        case ast.Constant(str(text)):
            return _respelled(expression(text, node), scope)
        case ast.BinOp():
            items = [_respelled(each, scope) for each in alternatives(node)]
            present = [each for each in items if not isinstance(each, ast.Constant)]
            if len(present) == 1:
                return _generic("Optional", present, node)
            return _generic("Union", items, node)
        case ast.Tuple(items):
            node.elts = [_respelled(each, scope) for each in items]
        case ast.Subscript(generic, inside):
            if name := next((n for c, n in _GENERICS.items() if scope.meaning(generic) is c), ""):
                node.value = expression(name, generic)
            node.slice = _respelled(inside, scope)
        case _ if isinstance(cls := scope.meaning(node), type) and cls in _NAMES:
            return expression(_NAMES[cls], node)
    return node


def _pattern(pattern: ast.expr, scope: Scope) -> ast.expr:
    match pattern:
        case ast.List(items):
            return _generic("List", [_pattern(each, scope) for each in items], pattern)
        case ast.Tuple(items):
            return _generic("Tuple", [_pattern(each, scope) for each in items], pattern)
        case ast.Dict([ast.expr() as key], [value]):
            return _generic("Dict", [_pattern(each, scope) for each in (key, value)], pattern)
        case ast.Call(ast.Name("type"), [ast.Constant(None) as none]):
            return none
        case ast.Name("object"):
            return expression("Any", pattern)
    return _respelled(pattern, scope)


def _without_text(node: ast.expr, origin: ast.expr) -> ast.expr:
    for each in ast.walk(node):
        put_at(each, origin)
    return node


def annotation(node: ast.expr, scope: Scope) -> ast.expr:
    return _without_text(_respelled(node, scope), node)


def checked_type(pattern: ast.expr, scope: Scope) -> ast.expr:
    """The annotation for a class in `isinstance`, or for a pattern of `support.has_type`."""
    return _without_text(_pattern(pattern, scope), pattern)
