"""The methods marked `@torch.jit.export`, which torch's tracer compiles beside the traced ones.

They have no example to trace, so libtorch compiles their text, after the names that only Python
knows have been spelled out. A method that it cannot compile runs as Python instead.
"""

from __future__ import annotations

import ast
import inspect
import math
import textwrap
import types
import warnings
from typing import Any

import torch
import torch.nn.functional as F

from torchshim._frames import user_stacklevel
from torchshim._text import one_line
from torchshim._torch import is_exported
from torchshim._trees import leaves
from torchshim.errors import TorchError
from torchshim.jit.module import Module
from torchshim.migrate.view.methods import EagerMethod
from torchshim.tracing.trace import TracedModel

_PLAIN = (bool, int, float, str, type(None))
# Written in Python, but with the arguments of the operator that has their name.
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


class _Uncompilable(Exception):
    pass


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
        if isinstance(self._meaning(node.func), torch.nn.Module):
            node.func = ast.Attribute(node.func, "forward")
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
        if isinstance(owner, torch.nn.Module) and node.attr != "forward":
            if inspect.ismethod(meaning):
                self.methods.append((owner, node.attr))
            elif node.attr in vars(owner):
                if not all(isinstance(x, (*_PLAIN, torch.Tensor)) for _, x in leaves(meaning)):
                    raise _Uncompilable(f"{ast.unparse(node)} has no TorchScript type")
                self.attributes.append((owner, node.attr, meaning))
        return self.generic_visit(node)


def _as_type(annotation: ast.expr) -> ast.expr:
    text = annotation.value if isinstance(annotation, ast.Constant) else None
    source = text if isinstance(text, str) else ast.unparse(annotation)
    return ast.parse(source.replace("typing.", ""), mode="eval").body


def _spelled(meaning: Any, node: ast.expr) -> ast.expr:
    """A global as libtorch knows it, where `torch.name` is the operator of that name."""
    if type(meaning) in _PLAIN:
        return ast.Constant(meaning)
    name = getattr(meaning, "__name__", "")
    is_native = inspect.isbuiltin(meaning) and any(
        getattr(home, name, None) is meaning for home in (torch, F, math)
    )
    if is_native or any(meaning is function for function in _AS_THEIR_OPERATOR):
        return ast.Attribute(ast.Name("torch"), name)
    raise _Uncompilable(f"only Python knows {ast.unparse(node)}")


class _Compiler:
    def __init__(self, model: TracedModel, module: Module) -> None:
        self._model = model
        paths = {id(layer): path for path, layer in model.model.named_modules()}
        self._traced = {key: module[path] if path else module for key, path in paths.items()}
        self._begun: set[tuple[int, str]] = set()

    def add(self, layer: Any, name: str) -> None:
        """Compiles a method, after those that it calls."""
        if id(layer) not in self._traced:
            raise _Uncompilable(f"{name} belongs to a module outside the model")
        if name in self._traced[id(layer)].methods:
            return
        if (id(layer), name) in self._begun:
            raise _Uncompilable(f"{name} calls itself, or cannot be compiled")
        self._begun.add((id(layer), name))
        function = getattr(layer, name).__func__
        if hasattr(function, "__wrapped__"):
            raise _Uncompilable(f"{name} has a decorator")
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
        if not isinstance(definition, ast.FunctionDef):
            raise _Uncompilable(f"{name} is not written with def")
        spelling = _Spelling(layer, function)
        returns, definition.returns = definition.returns, None
        definition.name, definition.decorator_list = name, []
        spelling.visit(definition)
        definition.returns = returns and _as_type(returns)
        for owner, callee in spelling.methods:
            self.add(owner, callee)
        for owner, attribute, value in spelling.attributes:
            if id(owner) in self._model.mirror.positions:
                self._model.add_attribute(owner, attribute, value)
        self._model.compile_method(layer, ast.unparse(definition) + "\n")


def _exported_names(cls: type) -> list[str]:
    names = {
        name: None for base in cls.__mro__[:-1] for name, f in vars(base).items() if is_exported(f)
    }
    return [name for name in names if name != "forward" and is_exported(getattr(cls, name))]


def view_with_exported_methods(model: TracedModel, module: Module) -> Any:
    """The torch view of a trace, once it has the model's exported methods."""
    by_class = {cls: _exported_names(cls) for cls in set(map(type, model.mirror.layers))}
    if not any(by_class.values()):
        return module.to_torch()
    compiler, eager = _Compiler(model, module), []
    for path, layer in model.model.named_modules():
        for name in by_class.get(type(layer), ()):
            try:
                compiler.add(layer, name)
            except (_Uncompilable, TorchError, OSError, SyntaxError, TypeError) as error:
                cause = one_line(str(error).partition("\n")[0]).rstrip(":.")
                advice = (
                    f"the exported method {type(layer).__name__}.{name} cannot be compiled "
                    f"({cause}), so it runs as Python on the original model, and no archive will "
                    "hold it: give it an example with trace_module"
                )
                warnings.warn(advice, stacklevel=user_stacklevel())
                eager.append((path, name, EagerMethod(getattr(layer, name), advice)))
    view = module.to_torch()
    for path, name, method in eager:
        setattr(view.get_submodule(path), name, method)
    return view
