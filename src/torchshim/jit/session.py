"""Scripted tracing: `TracingSession`."""

from __future__ import annotations

import keyword
import sys
from typing import TypeVar

from torchshim._native.arguments import flag, instance, utf8, wrong_type
from torchshim._native.handle import Handle
from torchshim._native.library import check, lib, take
from torchshim._torch import torch_wrapper
from torchshim.errors import TraceError
from torchshim.jit.findings import TraceFinding
from torchshim.jit.ir import Graph
from torchshim.jit.mirror import mirror, native_module
from torchshim.jit.module import Module
from torchshim.jit.tracer import Activation, TracingState, Variables
from torchshim.jit.trees import map_leaves
from torchshim.tensor import Tensor, as_tensor

T = TypeVar("T")


def is_nn_module(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


class _NativeSession(Handle, struct="ts_session", kind="TracingSession"):
    pass


class TracingSession:
    """Records the operators that this thread runs inside a `with` block.

    `model` is the `nn.Module` whose parameters and buffers the trace may use. With `strict`, a
    dict output is an error and a list output a finding. `force_outplace` records in-place
    operators as their out-of-place forms.
    """

    _quiet = False

    def __init__(
        self, model: object = None, strict: bool = True, force_outplace: bool = False
    ) -> None:
        is_compiled = native_module(model) is not None
        if not (model is None or is_compiled or is_nn_module(model)):
            raise wrong_type("model", "an nn.Module or None", model)
        self._model = None if is_compiled else model
        self._state = TracingState()
        self._state.strict = strict
        self._state.force_outplace = flag("force_outplace", force_outplace)
        self._activation: Activation | None = None
        self._native: _NativeSession | None = None
        self._finished: tuple[Graph, Module | None] | None = None
        self._input_names = {"self"}

    def __enter__(self) -> TracingSession:
        if self._activation is not None:
            raise TraceError("a session records once and cannot be nested: make a new one")
        modules = Variables(mirror(self._model))
        activation = self._activation = Activation(self._state, quiet=self._quiet)
        try:
            status = lib.ts_session_new(activation._ptr, modules, self._model is not None)
            self._native = _NativeSession._adopt(status)
        except BaseException as error:
            activation.end(error)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        native, activation = self._native, self._activation
        if native is None or activation is None:
            return
        try:
            activation.end(error)
            if error is None:
                self._finished = take(lib.ts_session_finish(native._ptr))
        finally:
            # On another thread it cannot end, and its own thread may still finish it.
            if activation.closed:
                self._native = None
                native.close()

    def _recording(self) -> tuple[_NativeSession, Activation]:
        if self._native is None or self._activation is None:
            raise TraceError("the session is not recording: do this inside its `with` block")
        return self._native, self._activation

    def _new_input_name(self, name: str | None) -> str:
        if name is None:
            numbers = range(len(self._input_names) - 1, sys.maxsize)
            return next(n for i in numbers if (n := f"input_{i}") not in self._input_names)
        if (
            not instance("name", name, str).isidentifier()
            or keyword.iskeyword(name)
            or not name.isascii()
        ):
            raise ValueError(f"{name!r} cannot name an argument: use an ASCII identifier")
        if name in self._input_names:
            raise ValueError(f"the name {name!r} is taken")
        return name

    def input(self, example: T, name: str | None = None) -> T:
        """Declares the next input: a tensor, or tuples, lists and dicts of them.

        Go on with the result. It holds the same tensors, except that one which the trace already
        knows is replaced by a new view of its memory.
        """
        native, _ = self._recording()
        name = self._new_input_name(name)
        request = Variables(example)
        reply = lib.ts_session_input(native._ptr, *utf8("name", name), request)
        bound = iter(take(reply, as_tensor))
        self._input_names.add(name)

        def replacement(given: object) -> object:
            tensor: Tensor = next(bound)
            if isinstance(given, Tensor):
                return given if given == tensor else tensor
            return take(lib.ts_tensor_get(tensor._ptr), torch_wrapper())

        declared: T = map_leaves(replacement, example)
        return declared

    def _fixed_input(self, value: T, name: str | None) -> T:
        """Declares an input that the module accepts only with this value."""
        native, _ = self._recording()
        name = self._new_input_name(name)
        check(lib.ts_session_fixed_input(native._ptr, *utf8("name", name), Variables(value)))
        self._input_names.add(name)
        return value

    def output(self, result: T) -> T:
        """Declares the next output and returns it. Several outputs make a tuple.

        Raises TraceError if the trace never saw one of its tensors.
        """
        native, _ = self._recording()
        check(lib.ts_session_output(native._ptr, Variables(result)))
        return result

    def _raise_warning_errors(self) -> None:
        if self._activation is not None:
            self._activation.listener.raise_errors()

    @property
    def state(self) -> TracingState:
        return self._state

    @property
    def graph(self) -> Graph:
        """The live graph while recording, and the cleaned-up trace afterwards.

        Its first input is the module, if there is a model or a module was called.
        """
        return self._state.graph if self._finished is None else Graph.cast(self._finished[0])

    @property
    def findings(self) -> list[TraceFinding]:
        """The tracer's warnings so far, whatever the warning filters say."""
        return [] if self._activation is None else list(self._activation.listener.findings)

    @property
    def module(self) -> Module:
        """The trace as a module over the model's own parameters and buffers.

        Raises TraceError unless the block has ended well, with an output.
        """
        if self._finished is None:
            raise TraceError(
                "there is a module only after the `with` block has ended without error"
            )
        if self._finished[1] is None:
            raise TraceError("the trace has no output: call session.output(result) in the block")
        return self._finished[1]

    def __repr__(self) -> str:
        if self._activation is None:
            return "<TracingSession not started>"
        status = "recording" if self._native else "finished" if self._finished else "failed"
        return f"<TracingSession {status}, {len(self.findings)} findings>"
