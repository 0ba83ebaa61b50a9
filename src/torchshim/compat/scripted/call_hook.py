"""Compiles a function's source again, with `hook(f)(x)` in the place of each call `f(x)`.

It also makes a shape equal to a list of the same numbers, because in TorchScript it is that list.
"""

from __future__ import annotations

import ast
import functools
import linecache
import warnings
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch

from torchshim.compat.scripted.user_code import codes_in

# After compiling, these string constants are replaced by the hook functions, which therefore need
# no name in any scope.
_HOOK, _COMPARABLE = "<torchshim's call hook>", "<torchshim's operand hook>"

Hook = Callable[[Any], Any]


def _identity(code: CodeType) -> tuple[Any, ...]:
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return code.co_name, code.co_firstlineno, arguments, code.co_freevars


class _Shape(tuple[Any, ...]):
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return super().__eq__(tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _comparable(operand: object) -> object:
    return _Shape(operand) if type(operand) is torch.Size else operand


def _through(placeholder: str, node: ast.expr) -> ast.expr:
    constant = ast.copy_location(ast.Constant(placeholder), node)
    function = ast.copy_location(ast.Attribute(constant, "__call__", ast.Load()), node)
    return ast.copy_location(ast.Call(function, [node], []), node)


def _insert_hooks(tree: ast.AST) -> None:
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Call):
            node.func = _through(_HOOK, node.func)
        elif isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Eq, ast.NotEq)):
            node.left = _through(_COMPARABLE, node.left)
            node.comparators = [_through(_COMPARABLE, each) for each in node.comparators]


@functools.lru_cache(maxsize=64)
def _codes_of_file(source: str, file: str) -> dict[tuple[Any, ...], CodeType | None]:
    """The whole file is compiled, so that each function keeps its scopes and its line numbers."""
    with warnings.catch_warnings():
        # Python already issued them when it first compiled the file
        warnings.simplefilter("ignore")
        try:
            _insert_hooks(tree := ast.parse(source, file))
            module = compile(tree, file, "exec", dont_inherit=True)
        except SyntaxError:
            return {}
    codes: dict[tuple[Any, ...], CodeType | None] = {}
    for code in codes_in(module):
        # Two lambdas on one line cannot be told apart.
        codes[_identity(code)] = None if _identity(code) in codes else code
    return codes


def _with_hook(code: CodeType, hook: Hook) -> CodeType:
    functions = {_HOOK: hook, _COMPARABLE: _comparable}

    def filled(constant: object) -> object:
        if isinstance(constant, CodeType):
            return _with_hook(constant, hook)
        return functions.get(constant, constant) if type(constant) is str else constant

    return code.replace(co_consts=tuple(map(filled, code.co_consts)))


@functools.lru_cache(maxsize=4096)
def _hooked_code(code: CodeType, file: str, hook: Hook) -> CodeType | None:
    """`file` is an argument because code objects from different files can be equal."""
    compiled = _codes_of_file("".join(linecache.getlines(file)), file).get(_identity(code))
    return compiled and _with_hook(compiled, hook)


def hooked(function: FunctionType, hook: Hook) -> FunctionType | None:
    """A copy of `function` whose calls go through `hook`, or None if it has no source."""
    file = function.__code__.co_filename
    linecache.lazycache(file, function.__globals__)  # for a module in a zip file
    if (code := _hooked_code(function.__code__, file, hook)) is None:
        return None
    twin = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
