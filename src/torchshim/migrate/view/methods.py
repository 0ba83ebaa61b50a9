"""A torch view's methods, with the members that torch gives a `ScriptMethod`."""

from __future__ import annotations

import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchshim._common.torch_internals import hidden_from_dynamo, script_error_class
from torchshim.errors import RaisedByScript, TorchError
from torchshim.jit.module import Module
from torchshim.jit.objects import Method
from torchshim.migrate.torch_internals import script_type
from torchshim.migrate.view.graphs import GraphView, graph_view


class ScriptError(RaisedByScript, script_error_class()):  # type: ignore[misc]
    """A `raise` in TorchScript, which `except torch.jit.Error` catches too."""


def script_error(error: RaisedByScript) -> ScriptError:
    converted = ScriptError(*error.args)
    converted.backtrace = error.backtrace
    return converted


class NoSuchMethod(KeyError, TorchError):
    """Code that looks at each layer's graph expects a RuntimeError from one without `forward`."""


@dataclass(frozen=True)
class ArgumentView:
    name: str
    type: Any
    kwarg_only: bool = False
    default_value: Any = None
    has_default: bool = False

    def has_default_value(self) -> bool:
        return self.has_default


class SchemaView:
    """As `torch.FunctionSchema`. The first argument is `self`."""

    overload_name = ""

    def __init__(self, method: Method) -> None:
        self.name, self._text = method.name, method.schema
        graph, signature = method.graph, method.python_signature(as_torch=True)
        own_type, *others = (script_type(value.type) for value in graph.inputs)
        self.arguments = [ArgumentView("self", own_type)]
        for parameter, declared in zip(signature.parameters.values(), others, strict=True):
            default = () if parameter.default is parameter.empty else (parameter.default, True)
            keyword_only = parameter.kind is parameter.KEYWORD_ONLY
            self.arguments.append(ArgumentView(parameter.name, declared, keyword_only, *default))
        self.returns = [ArgumentView("", script_type(graph.outputs[0].type))]

    def __repr__(self) -> str:
        return self._text


class _ScriptFunction:
    """The `__func__` of a view's method. A bound method forwards unknown attributes to it."""

    def __init__(self, module: Module, name: str, function: Callable[..., Any]) -> None:
        self._module, self.name, self.__wrapped__ = module, name, function

    @hidden_from_dynamo  # Dynamo would recompile for each of these short-lived objects
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__"):
            return self.name
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """torch.compile fails on a method unless `inspect.isfunction` accepts its `__func__`."""
        return types.FunctionType

    def __eq__(self, other: object) -> bool:
        return type(other) is _ScriptFunction and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def _compiled(self) -> Method:
        try:
            return self._module.method(self.name)
        except KeyError as error:
            raise NoSuchMethod(*error.args) from None

    @property
    def graph(self) -> GraphView:
        return graph_view(self._module, self._compiled(), inlined=False)

    @property
    def inlined_graph(self) -> GraphView:
        return graph_view(self._module, self._compiled(), inlined=True)

    @property
    def code(self) -> str:
        return self._compiled().source

    @property
    def schema(self) -> SchemaView:
        return SchemaView(self._compiled())


def bound_method(view: Any, name: str, function: Callable[..., Any] | None = None) -> Any:
    def call(view: Any, /, *args: Any, **kwargs: Any) -> Any:
        return view._run(name, args, kwargs, False)

    run = function or call
    return types.MethodType(_ScriptFunction(view._torchshim_module, name, run), view)


class Forward:
    """Makes `forward` a method like the compiled ones. On the class it stays a plain function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __get__(self, view: Any, owner: type) -> Any:
        return self._function if view is None else bound_method(view, "forward", self._function)


@dataclass
class EagerMethod:
    """A method of the traced model that the trace lacks, and that Python runs instead."""

    method: Callable[..., Any]
    advice: str

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.method(*args, **kwargs)
