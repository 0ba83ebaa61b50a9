"""Handles code that Python runs but the compiler would skip, since it reads only a function's body.

Such code is in a decorator's wrapper, a method set on one layer, or a class's own `__call__`.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from torchshim.compat.compiler.diagnostics import CompileError, Diagnostic, place_of
from torchshim.compat.compiler.scope import statement

# The wrappers of these modules warn, or choose how the function runs, and change no result.
_TRANSPARENT = ("torch._dynamo", "torch._compile", "torch.jit", "typing_extensions", "warnings")
_CALL_STEPS = ("__call__", "_call_impl", "__getattribute__", "__setattr__")


def _home(function: Any) -> str:
    """The module of its code. `functools.wraps` changes `__module__`."""
    return str(getattr(function, "__globals__", {}).get("__name__", ""))


def _is_torchs(function: Any) -> bool:
    return _home(function).startswith("torch.")


def _wrappers(function: Any) -> Iterator[Any]:
    while hasattr(function, "__wrapped__"):
        yield function
        function = function.__wrapped__


def _grad_mode(wrapper: Any) -> bool | None:
    """Whether it turns gradients on or off. None for a wrapper that does something else."""
    if _home(wrapper) != "torch.utils._contextlib":
        return None
    factory = inspect.getclosurevars(wrapper).nonlocals.get("ctx_factory")
    context: Any = getattr(factory, "__self__", None)
    if type(context) in (torch.inference_mode, torch.set_grad_enabled):
        return bool(context.mode) == (type(context) is torch.set_grad_enabled)
    return {torch.no_grad: False, torch.enable_grad: True}.get(type(context))


def inline_decorators(function: Any, definition: ast.FunctionDef) -> bool:
    """Puts the body into a `with` for each decorator of grad mode, and refuses any other.

    Returns whether it changed the definition.
    """
    plain, is_changed = inspect.unwrap(function), False
    for wrapper in reversed(list(_wrappers(function))):
        if _home(wrapper).startswith(_TRANSPARENT) or (_is_torchs(wrapper) and _is_torchs(plain)):
            continue
        if (is_enabled := _grad_mode(wrapper)) is None:
            reason = (
                f"{plain.__qualname__} has a decorator that TorchScript would skip. "
                "Write what it does in the function's body"
            )
            raise CompileError(Diagnostic(place_of(plain), reason))
        context = "_runtime_.enable_grad()" if is_enabled else "_torch_.no_grad()"
        block = statement(f"with {context}: pass", definition)
        assert isinstance(block, ast.With)
        block.body, definition.body, is_changed = definition.body, [block], True
    return is_changed


def require_plain_calls(layer: torch.nn.Module) -> None:
    """Raises CompileError if a call of the layer runs code that the compiler cannot follow."""
    cls = type(layer)
    for name in _CALL_STEPS:
        if inspect.isfunction(step := getattr(cls, name)) and not _is_torchs(step):
            reason = f"TorchScript never runs {cls.__name__}.{name}. Move its code into forward"
            raise CompileError(Diagnostic(place_of(step), reason))
    for name, value in vars(layer).items():
        is_compiled = name in ("forward", "_call_impl") or not hasattr(torch.nn.Module, name)
        if is_compiled and inspect.isfunction(getattr(cls, name, None)):
            reason = (
                f"{name} is replaced on one {cls.__name__}, but TorchScript compiles the methods "
                "of classes. Override it in a subclass"
            )
            raise CompileError(Diagnostic(place_of(value), reason))
    for hook in [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]:
        if not inspect.isfunction(hook):
            reason = (
                f"a {cls.__name__} has the hook {type(hook).__name__}, but TorchScript compiles "
                "only hooks that are functions. For pruning or a norm of torch.nn.utils, make it "
                "permanent with its `remove` function"
            )
            raise CompileError(Diagnostic(place_of(hook), reason))
    if torch.nn.utils.parametrize.is_parametrized(layer):
        reason = (
            f"a {cls.__name__} computes its weights by a parametrization, which TorchScript "
            "lacks. Make it permanent with torch.nn.utils.parametrize.remove_parametrizations"
        )
        raise CompileError(Diagnostic("", reason))
