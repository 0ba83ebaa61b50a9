"""Lets compiled code call a method of a base class, as in `super().forward(x)`."""

from __future__ import annotations

import ast
import inspect
from types import FunctionType

from torchshim.compat.compiler.scope import Scope, expression, refused


def _base_method(name: str, scope: Scope) -> FunctionType | None:
    cells = zip(scope.function.__code__.co_freevars, scope.function.__closure__ or (), strict=True)
    owner = next((cell.cell_contents for free, cell in cells if free == "__class__"), None)
    order = type(scope.layer).__mro__
    bases = order[order.index(owner) + 1 :] if owner in order else ()
    found = next((vars(base)[name] for base in bases if name in vars(base)), None)
    return found if inspect.isfunction(found) else None


def inherited_method(callee: ast.expr, scope: Scope) -> ast.expr | None:
    """Rewrites `super().name` to a copy of the base's method, added to the stand-in's class."""
    match callee:
        case ast.Attribute(ast.Call(ast.Name("super"), arguments), name):
            method = None if arguments else _base_method(name, scope)
        case _:
            return None
    if method is None:
        return refused(callee, "only a layer's `super()`, without arguments, can be compiled")
    alias = "_" + "_".join(filter(str.isidentifier, method.__qualname__.split(".")))
    # The compiler takes a method's name from its function, so the function is renamed.
    twin = FunctionType(
        method.__code__, method.__globals__, alias, method.__defaults__, method.__closure__
    )
    twin.__annotations__, twin.__kwdefaults__ = method.__annotations__, method.__kwdefaults__
    vars(twin).update(vars(method))
    if getattr(type(scope.layer), alias, twin).__code__ is not method.__code__:
        return refused(callee, f"two base classes have a method {method.__qualname__}")
    setattr(type(scope.layer), alias, twin)
    return expression(f"self.{alias}", callee)
