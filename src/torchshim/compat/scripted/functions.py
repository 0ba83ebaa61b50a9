"""Calls into scripted code, and the calls that such code makes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, NoReturn

import torch

from torchshim._common.torch_internals import hidden_from_dynamo, is_tracing, script_error_class
from torchshim.compat.archives import refuse_saving
from torchshim.compat.scripted.call_hook import hooked
from torchshim.compat.scripted.trace_guard import TraceGuard
from torchshim.compat.scripted.user_code import (
    is_script_class,
    is_user_function,
    reachable,
)
from torchshim.compat.scripted.values import (
    copied,
    require_plain_operators,
    require_same_meaning,
    with_declared_types,
)
from torchshim.compat.torch_internals import is_ignored, is_unused, set_compiled_form

# Replacements that return what these functions return in compiled code, by the function's `id`.
_CONSTANT = {
    id(torch.jit.is_scripting): lambda: True,  # type: ignore[attr-defined]
    id(torch.jit.is_tracing): lambda: False,  # type: ignore[attr-defined]
    id(torch._C._get_tracing_state): lambda: False,
    id(torch.overrides.has_torch_function): lambda *_: False,
    id(torch.overrides.has_torch_function_unary): lambda *_: False,
    id(torch.overrides.has_torch_function_variadic): lambda *_: False,
}
_FORKS = ("torch.jit._async", "torchshim.compat.eager")


class _Thread(threading.local):
    in_script = False
    guard: TraceGuard | None = None


_thread = _Thread()


def _raise_unused(name: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise script_error_class()(
        f"{name} is marked with @torch.jit.unused, so it is ignored and scripted code cannot run it"
    )


def _as_it_is(function: FunctionType) -> FunctionType:
    if guard := _thread.guard:
        for reached in filter(is_user_function, reachable(function)):
            guard.note_code(reached.__code__)
    return function


def _body(function: Any) -> Any:
    """The hooked function without its decorators, which torch's compiler ignores too."""
    inner = inspect.unwrap(function)
    if not is_user_function(inner) or inspect.isgeneratorfunction(inner):
        return function
    if (twin := hooked(inner, callee)) is None:
        _require_same_meaning(inner)
        return _as_it_is(inner)
    if _thread.guard:
        _thread.guard.note_code(inner.__code__)
    return twin


@functools.lru_cache(maxsize=256)
def _require_same_meaning(function: FunctionType) -> None:
    require_same_meaning(function, f"{function.__qualname__}, which has no source file,")


def _construct(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    require_plain_operators(cls)
    instance: Any = object.__new__(cls)
    callee(instance.__init__)(*args, **kwargs)
    return instance


def _fork(fork: Callable[..., Any], func: Any, /, *args: Any, **kwargs: Any) -> Any:
    return fork(callee(func), *args, **kwargs)


def callee(function: Any) -> Any:
    """What scripted code runs when it calls `function`."""
    if constant := _CONSTANT.get(id(function)):
        return constant
    kind = type(function)
    if kind is MethodType:
        return MethodType(callee(function.__func__), function.__self__)
    if kind is ScriptedFunction:
        return _body(function.original)
    if kind is type:
        return functools.partial(_construct, function) if is_script_class(function) else function
    if kind is not FunctionType:
        is_object = is_user_function(vars(kind).get("__call__")) and is_script_class(kind)
        return callee(function.__call__) if is_object else function
    if is_unused(function):
        return functools.partial(_raise_unused, function.__qualname__)
    if is_ignored(function):
        return _as_it_is(function)
    if function.__name__ == "fork" and function.__module__ in _FORKS:
        return functools.partial(_fork, function)
    return _body(prepared(function))


def prepared(obj: Any) -> Any:
    return obj.__prepare_scriptable__() if hasattr(obj, "__prepare_scriptable__") else obj


class ScriptedFunction:
    """What `script` makes of a function or method.

    It forwards attributes to the original function, so that torch's own compiler finds the
    original's source and globals.
    """

    def __init__(self, original: FunctionType) -> None:
        self.original = original
        self.__module__, self.__doc__ = original.__module__, original.__doc__
        self.save = self.save_to_buffer = functools.partial(refuse_saving, original)
        # Skipped by torch.compile, which would follow the branches for eager mode.
        set_compiled_form(self, None)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return FunctionType

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "original"), name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<scripted {self.original.__qualname__}>"

    def __reduce__(self) -> Any:
        path = self.original.__qualname__
        home: Any = sys.modules.get(self.__module__)
        named = functools.reduce(lambda at, name: getattr(at, name, None), path.split("."), home)
        return path if named is self else (ScriptedFunction, (self.original,))

    @functools.cached_property
    def _convert(self) -> Callable[..., tuple[Any, Any]]:
        return with_declared_types(self.original)

    @hidden_from_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.in_script:
            return _body(self.original)(*args, **kwargs)
        args, kwargs = self._convert(*copied((args, kwargs), {}))
        guard = TraceGuard(args) if is_tracing() else None
        try:
            _thread.in_script, _thread.guard = True, guard
            with guard or contextlib.nullcontext():
                result = _body(self.original)(*args, **kwargs)
            if guard:
                guard.check()
            return copied(result, {})
        finally:
            _thread.in_script, _thread.guard = False, None
