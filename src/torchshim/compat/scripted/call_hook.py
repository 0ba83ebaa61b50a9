"""Compiles a function's source again, with `hook(f)(x)` in the place of each call `f(x)`."""

from __future__ import annotations

import ast
import functools
import linecache
import warnings
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from torchshim.compat.scripted.user_code import codes_in

# The hook takes this constant's place in the compiled code, so it needs no name in any scope.
_PLACEHOLDER = "<torchshim's call hook>"

Hook = Callable[[Any], Any]


def _identity(code: CodeType) -> tuple[Any, ...]:
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return code.co_name, code.co_firstlineno, arguments, code.co_freevars


def _hook_calls(tree: ast.AST) -> None:
    for call in [node for node in ast.walk(tree) if isinstance(node, ast.Call)]:
        placeholder = ast.copy_location(ast.Constant(_PLACEHOLDER), call.func)
        hook = ast.copy_location(ast.Attribute(placeholder, "__call__", ast.Load()), call.func)
        call.func = ast.copy_location(ast.Call(hook, [call.func], []), call.func)


@functools.lru_cache(maxsize=64)
def _codes_of_file(source: str, file: str) -> dict[tuple[Any, ...], CodeType | None]:
    """The whole file is compiled, so that each function keeps its scopes and its line numbers."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python gave them when it first compiled the file.
        try:
            _hook_calls(tree := ast.parse(source, file))
            module = compile(tree, file, "exec", dont_inherit=True)
        except SyntaxError:
            return {}
    codes: dict[tuple[Any, ...], CodeType | None] = {}
    for code in codes_in(module):
        # Two lambdas on one line cannot be told apart.
        codes[_identity(code)] = None if _identity(code) in codes else code
    return codes


def _with_hook(code: CodeType, hook: Hook) -> CodeType:
    def filled(constant: object) -> object:
        if isinstance(constant, CodeType):
            return _with_hook(constant, hook)
        return hook if type(constant) is str and constant == _PLACEHOLDER else constant

    return code.replace(co_consts=tuple(map(filled, code.co_consts)))


@functools.lru_cache(maxsize=4096)
def _hooked_code(code: CodeType, file: str, hook: Hook) -> CodeType | None:
    """`file` is an argument because code objects from different files can be equal."""
    compiled = _codes_of_file("".join(linecache.getlines(file)), file).get(_identity(code))
    return compiled and _with_hook(compiled, hook)


def hooked(function: FunctionType, hook: Hook) -> FunctionType | None:
    """A function with the same globals, closure and defaults. None if there is no source."""
    file = function.__code__.co_filename
    linecache.lazycache(file, function.__globals__)  # for a module in a zip file
    if (code := _hooked_code(function.__code__, file, hook)) is None:
        return None
    twin = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
