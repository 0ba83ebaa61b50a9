"""The native side of a `TracingSession`, which turns a trace into a module."""

from __future__ import annotations

from typing import Any

from torchshim._common.argument_checks import utf8
from torchshim._common.torch_internals import tensor_impl
from torchshim._native import _ffi
from torchshim._native.handle import Handle
from torchshim._native.library import check, lib, take_typed
from torchshim.jit.activation import Activation
from torchshim.jit.ir import Graph
from torchshim.jit.module import Module
from torchshim.jit.variables import Variables
from torchshim.tensor import Tensor, as_tensor


class ModuleBuilder(Handle, struct="ts_session", kind="TracingSession"):
    """Records what a trace needs besides operators: the model, the inputs and the outputs."""

    _ptr: _ffi.ts_session

    def __init__(
        self,
        activation: Activation,
        modules: list[tuple[Any, ...]] | ModuleBuilder,
        has_model: bool,
    ) -> None:
        """Starts a module, or another method of one.

        `modules` describes a tree, children first. Each entry holds a class name, the training
        flag, and dicts of parameters, buffers, attributes and children. If `modules` is an earlier
        builder, the new method goes into that builder's module.
        """
        self._own(lib.ts_session_new(activation._ptr, Variables(modules), has_model))

    def add_input(self, name: str, example: object) -> list[Tensor]:
        """Returns the tensor that the traced code must use for each one in `example`."""
        reply = lib.ts_session_input(self._ptr, *utf8("name", name), Variables(example))
        return take_typed(reply, as_tensor)

    def add_fixed_input(self, name: str, value: object) -> None:
        """Adds an input that the module accepts only with this value."""
        check(lib.ts_session_fixed_input(self._ptr, *utf8("name", name), Variables(value)))

    def add_output(self, result: object) -> None:
        check(lib.ts_session_output(self._ptr, Variables(result)))

    def enter_layer(self, layer: int, arguments: dict[str, object]) -> int:
        """Notes that a layer, by its place among the entries, is being called.

        Returns the number for `leave_layer`, or 0 if the thread is not recording.
        """
        return check(lib.ts_session_enter(self._ptr, layer, Variables(arguments)))

    def leave_layer(self, call: int, result: object) -> None:
        check(lib.ts_session_leave(self._ptr, call, Variables(result)))

    def enter_grad_block(self, number: int, enabled: bool) -> None:
        """Notes the grad mode that the code has set from here on. Number 0 is the caller's mode."""
        check(lib.ts_session_grad_block(self._ptr, number, enabled))

    def enable_grad_block(self, number: int) -> None:
        """Corrects a block that was entered as having no gradients."""
        check(lib.ts_session_enable_grad_block(self._ptr, number))

    def add_attribute(self, layer: int, name: str, value: object) -> None:
        """Does nothing if the layer has an attribute of that name."""
        check(lib.ts_session_attribute(self._ptr, layer, *utf8("name", name), Variables(value)))

    def is_constant(self, tensor: object) -> bool:
        """Whether the trace has used the tensor without knowing where it came from."""
        return bool(check(lib.ts_session_is_constant(self._ptr, tensor_impl(tensor))))

    def assign(self, layer: int, name: str, tensor: object, *, needs_copy: bool) -> None:
        """Makes each call end by storing the tensor in an attribute that the layer has.

        The attribute starts as that tensor or, with `needs_copy`, as a copy of it.
        """
        request = Variables(tensor)
        check(lib.ts_session_assign(self._ptr, layer, *utf8("name", name), request, needs_copy))

    def compile_method(self, layer: int, source: str) -> None:
        """Gives a layer a method that is written in TorchScript text."""
        check(lib.ts_session_compile(self._ptr, layer, *utf8("source", source)))

    def operation(self, op_name: str, arguments: tuple[object, ...]) -> Graph:
        """A separate graph that applies one operator to inputs of the arguments' types."""
        request = Variables(arguments)
        return take_typed(lib.ts_session_operator(self._ptr, *utf8("op_name", op_name), request))

    def splice(self, operation: Graph, arguments: tuple[object, ...], results: object) -> None:
        """Records that `operation` computes `results` from `arguments`."""
        requests = Variables(arguments), Variables(results)
        check(lib.ts_session_splice(self._ptr, operation._ptr, *requests))

    def finish(self, method: str, *, keep_graph: bool) -> tuple[Graph, Module | None]:
        """The cleaned-up graph, if it is to be kept, and the module, if there was an output."""
        return take_typed(lib.ts_session_finish(self._ptr, *utf8("method", method), keep_graph))
