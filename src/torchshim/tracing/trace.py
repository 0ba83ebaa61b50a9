"""Tracing one call: `trace`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torchshim._checks import wrong_type
from torchshim._torch import is_nn_module
from torchshim.errors import TraceError
from torchshim.jit.module import Module
from torchshim.tracing.example import Arguments
from torchshim.tracing.session import TracingSession


class _ModuleOnlySession(TracingSession):
    """Nobody sees its graph, which the module can therefore take without a copy."""

    _keeps_graph = False


def require_traceable(function: object) -> None:
    if not callable(function):
        raise wrong_type("fn_or_model", "a function or an nn.Module", function)


def model_of(function: object) -> Any:
    """The `nn.Module` that `function` is or is a method of, or None."""
    require_traceable(function)
    candidates = (function, getattr(function, "__self__", None))
    return next(filter(is_nn_module, candidates), None)


def _parameter_names(function: Any) -> tuple[list[str], list[str]]:
    """The names that take positional arguments, and all names."""
    try:
        signature = inspect.signature(function.forward if is_nn_module(function) else function)
    except ValueError:  # a built-in
        return [], []
    parameters = signature.parameters.values()
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return positional, list(signature.parameters)


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, (bool, int, float, str))


def record(session: TracingSession, function: Callable[..., Any], arguments: Arguments) -> Any:
    """Runs the call in a new session, and returns its result."""
    positional, known = _parameter_names(function)
    kwargs = arguments.kwargs

    def place(name: str) -> tuple[bool, int]:
        return _is_plain(kwargs[name]), known.index(name) if name in known else len(known)

    def declare(value: object, name: str | None) -> object:
        return (session._fixed_input if _is_plain(value) else session.input)(value, name)

    usable = [name if name.isascii() and name != "self" else None for name in positional]
    names = usable + [None] * len(arguments.args)

    def run() -> Any:
        given = zip(arguments.args, names, strict=False)
        args = [declare(value, name) for value, name in given]
        keywords = {name: declare(kwargs[name], name) for name in sorted(kwargs, key=place)}
        result = function(*args, **keywords)
        if result is None:
            raise TraceError("the traced code returned None: return the tensors that it computes")
        return session.output(result)

    return session._call_recording(run)


def trace_call(
    function: Callable[..., Any], example: Arguments, strict: bool, force_outplace: bool
) -> Module:
    session = _ModuleOnlySession(model_of(function), strict, force_outplace)
    record(session, function, example)
    session._raise_warning_errors()
    return session.module


def trace(
    fn_or_model: Callable[..., Any],
    example_inputs: object,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    strict: bool = True,
) -> Module:
    """Calls a function or `nn.Module` once, and returns a module that repeats its operators.

    `example_inputs` is a tuple of positional arguments, or one tensor. A plain argument, such as
    a flag, is fixed: the module raises for another value. Check the result with `verify`.
    """
    return trace_call(fn_or_model, Arguments.of(example_inputs, example_kwargs), strict, False)
