"""A Python method as TorchScript text, with its globals replaced by values or operators."""

from __future__ import annotations

import ast
import inspect
import math
import textwrap
import types
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.jit import is_scripting  # type: ignore[attr-defined]

from torchshim._common.trees import leaves
from torchshim.compat.torch_internals import is_ignored

_PLAIN = (bool, int, float, str, type(None))
# These are Python functions, but their first two arguments match the operator of the same name.
_AS_THEIR_OPERATOR = (
    F.relu,
    F.leaky_relu,
    F.elu,
    F.silu,
    F.sigmoid,
    F.tanh,
    F.softmax,
    F.log_softmax,
)
_UNKNOWN = object()


class Uncompilable(Exception):
    pass


def _is_like_its_operator(meaning: object) -> bool:
    return any(meaning is function for function in _AS_THEIR_OPERATOR)


class _Spelling(ast.NodeTransformer):
    """Rewrites one method as an archive would hold it, and notes what it needs of the layers."""

    def __init__(self, layer: Any, function: Any) -> None:
        self._outside = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
        self._locals = set(function.__code__.co_varnames[1:])
        self._outside[function.__code__.co_varnames[0]] = layer
        self.methods: list[tuple[Any, str]] = []
        self.attributes: list[tuple[Any, str, Any]] = []

    def _meaning(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Name) and node.id not in self._locals:
            return self._outside.get(node.id, _UNKNOWN)
        if isinstance(node, ast.Attribute):
            owner = self._meaning(node.value)
            if isinstance(owner, (types.ModuleType, torch.nn.Module)):
                return getattr(owner, node.attr, _UNKNOWN)
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            owner = self._meaning(node.value)
            if isinstance(owner, (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)):
                return owner[node.slice.value]  # type: ignore[index]
        return _UNKNOWN

    def visit_arg(self, node: ast.arg) -> ast.arg:
        node.annotation = node.annotation and _as_type(node.annotation)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AnnAssign:
        node.annotation, node.value = (
            _as_type(node.annotation),
            node.value and self.visit(node.value),
        )
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        callee = self._meaning(node.func)
        if callee is is_scripting:
            return ast.Constant(True)
        if isinstance(callee, torch.nn.Module):
            node.func = ast.Attribute(node.func, "forward")
        elif _is_like_its_operator(callee) and len(node.args) > 2:
            raise Uncompilable(f"only Python knows {ast.unparse(node)}")
        return self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if isinstance(self._meaning(node), torch.nn.Module):
            name = ast.Constant(str(ast.literal_eval(node.slice)))
            return ast.Call(ast.Name("getattr"), [self.visit(node.value), name], [])
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        meaning = self._meaning(node)
        is_known = meaning is _UNKNOWN or isinstance(meaning, torch.nn.Module)
        return node if is_known else _spelled(meaning, node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        owner, meaning = self._meaning(node.value), self._meaning(node)
        if isinstance(owner, types.ModuleType):
            return _spelled(meaning, node)
        if isinstance(owner, torch.nn.Module):
            if node.attr == "forward" or inspect.ismethod(meaning):
                self.methods.append((owner, node.attr))
            elif node.attr in vars(owner):
                if not all(isinstance(x, (*_PLAIN, torch.Tensor)) for _, x in leaves(meaning)):
                    raise Uncompilable(f"{ast.unparse(node)} has no TorchScript type")
                self.attributes.append((owner, node.attr, meaning))
        return self.generic_visit(node)


def _as_type(annotation: ast.expr) -> ast.expr:
    text = annotation.value if isinstance(annotation, ast.Constant) else None
    source = text if isinstance(text, str) else ast.unparse(annotation)
    return ast.parse(source.replace("typing.", ""), mode="eval").body


def _spelled(meaning: Any, node: ast.expr) -> ast.expr:
    """A global as libtorch knows it, where `torch.name` is the operator of that name."""
    if type(meaning) in (int, float) and math.copysign(1, meaning) < 0:
        return ast.UnaryOp(ast.USub(), ast.Constant(-meaning))  # so that `unparse` adds parentheses
    if type(meaning) in _PLAIN:
        return ast.Constant(meaning)
    name = getattr(meaning, "__name__", "")
    is_native = inspect.isbuiltin(meaning) and any(
        getattr(home, name, None) is meaning for home in (torch, F, math)
    )
    if is_native or _is_like_its_operator(meaning):
        return ast.Attribute(ast.Name("torch"), name)
    raise Uncompilable(f"only Python knows {ast.unparse(node)}")


def _definition(function: Any, name: str) -> ast.FunctionDef:
    """The function's syntax tree, without decorators, and with `# type:` turned to annotations."""
    source = textwrap.dedent(inspect.getsource(function))
    (definition,) = ast.parse(source, type_comments=True).body
    if hasattr(function, "__wrapped__") or not isinstance(definition, ast.FunctionDef):
        raise Uncompilable(f"{name} is not a plain def")
    if definition.type_comment:
        declared = ast.parse(definition.type_comment, mode="func_type")
        parameters = reversed(definition.args.args)
        for parameter, annotation in zip(parameters, reversed(declared.argtypes), strict=False):
            parameter.annotation = annotation
        definition.returns = declared.returns
    definition.name, definition.decorator_list, definition.type_comment = name, [], None
    return definition


class ScriptText(NamedTuple):
    """The text, and the methods and plain attributes that it needs of each layer."""

    text: str
    methods: list[tuple[Any, str]]
    attributes: list[tuple[Any, str, Any]]


def spell_method(layer: Any, name: str) -> ScriptText:
    """Raises Uncompilable, or what `inspect` and `ast` raise for a method without usable source."""
    if (function := getattr(getattr(layer, name), "__func__", None)) is None:
        raise Uncompilable(f"{name} is no ordinary method")
    if is_ignored(function):
        raise Uncompilable(f"{name} is marked to stay Python")
    definition, spelling = _definition(function, name), _Spelling(layer, function)
    returns, definition.returns = definition.returns, None
    spelling.visit(definition)
    definition.returns = returns and _as_type(returns)
    return ScriptText(ast.unparse(definition) + "\n", spelling.methods, spelling.attributes)
