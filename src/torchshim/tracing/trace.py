"""Tracing one call: `trace`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torchshim.jit.activation import Activation
from torchshim.jit.module import Module
from torchshim.jit.module_builder import ModuleBuilder
from torchshim.jit.sharing import native_module
from torchshim.tracing.arguments import Arguments
from torchshim.tracing.assignments import Assignments
from torchshim.tracing.mirror import AttributesOf, Mirror
from torchshim.tracing.traced_call import model_of, record
from torchshim.tracing.tracing_session import TracingSession


class TracedModel:
    """Builds one TorchScript module for a model. Each call of `trace` adds a method to it."""

    def __init__(
        self,
        model: Any,
        strict: bool,
        force_outplace: bool,
        attributes_of: AttributesOf = lambda _: {},
    ) -> None:
        self.model: Any = model if native_module(model) is None else None
        self.mirror = Mirror(self.model, attributes_of)
        self.assignments = Assignments(self.mirror)
        self.builder: ModuleBuilder | None = None
        """The builder of the latest trace. `add_attribute` and `compile_method` need one."""
        self._options = strict, force_outplace

    def trace(self, method: str, function: Callable[..., Any], example: Arguments) -> Module:
        session = _MethodSession(self, method, *self._options)
        record(session, function, example)
        if state := self.assignments.first_call_state:
            from torchshim.tracing.first_call import require_like_later_calls

            require_like_later_calls(session.module, method, function, example, state)
        session._raise_warning_errors()
        return session.module

    def add_attribute(self, layer: Any, name: str, value: object) -> None:
        """Adds an attribute to a layer's TorchScript module, unless it has one of that name."""
        assert self.builder is not None
        self.builder.add_attribute(self.mirror.positions[id(layer)], name, value)

    def compile_method(self, layer: Any, source: str) -> None:
        assert self.builder is not None
        self.builder.compile_method(self.mirror.positions[id(layer)], source)


class _MethodSession(TracingSession):
    """Traces one method of a `TracedModel`. Its graph is not exposed, so it needs no copy."""

    _keeps_graph = False

    def __init__(self, traced: TracedModel, method: str, strict: bool, outplace: bool) -> None:
        super().__init__(traced.model, strict, outplace)
        self._traced, self._method = traced, method

    def _model_assignments(self) -> Assignments:
        return self._traced.assignments

    def _new_builder(self, activation: Activation, mirror: Mirror) -> ModuleBuilder:
        modules = self._traced.builder or mirror.entries
        builder = ModuleBuilder(activation, modules, self._model is not None)
        self._traced.builder = ModuleBuilder.cast(builder)
        return builder


def trace(
    fn_or_model: Callable[..., Any],
    example_inputs: object,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    strict: bool = True,
) -> Module:
    """Calls a function or `nn.Module`, and returns a module that repeats its operators.

    `example_inputs` is a tuple of positional arguments, or one tensor. A plain argument, such as
    a flag, is fixed: the module raises for another value. Check the result with `verify`.
    """
    example = Arguments.of(example_inputs, example_kwargs)
    return TracedModel(model_of(fn_or_model), strict, False).trace("forward", fn_or_model, example)
