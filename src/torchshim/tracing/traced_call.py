"""Runs one call of a function or model in a session, with its arguments as the inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchshim._common.argument_checks import wrong_type
from torchshim._common.torch_internals import is_nn_module
from torchshim.errors import TraceError
from torchshim.tracing.arguments import Arguments
from torchshim.tracing.layer_calls import parameter_names
from torchshim.tracing.tracing_session import TracingSession


def require_traceable(function: object) -> None:
    if not callable(function):
        raise wrong_type("fn_or_model", "a function or an nn.Module", function)


def model_of(function: object) -> Any:
    """The `nn.Module` that `function` is or is a method of, or None."""
    require_traceable(function)
    candidates = (function, getattr(function, "__self__", None))
    return next(filter(is_nn_module, candidates), None)


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, (bool, int, float, str))


def record(session: TracingSession, function: Callable[..., Any], arguments: Arguments) -> Any:
    """Runs the call in a new session, and returns its result."""
    positional, known = parameter_names(function)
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

    session._call_again = lambda: arguments.passed_to(function)
    return session._call_recording(run)
