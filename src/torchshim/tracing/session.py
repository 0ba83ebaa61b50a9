"""Scripted tracing: `TracingSession`."""

from __future__ import annotations

import contextlib
import keyword
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from torchshim._checks import instance, utf8, wrong_type
from torchshim._native.handle import Handle
from torchshim._native.library import check, lib, take
from torchshim._torch import is_nn_module, is_torch, torch_wrapper
from torchshim._trees import map_leaves
from torchshim.errors import TorchError, TraceError
from torchshim.jit.execution_plan import ExecutionPlan
from torchshim.jit.ir import Graph
from torchshim.jit.module import Module
from torchshim.jit.tracing_state import Activation, TracingState, Variables
from torchshim.tensor import Tensor, as_tensor, is_array
from torchshim.tracing.mirror import HeldBuffer, mirror, native_module
from torchshim.tracing.trace_finding import TraceFinding

T = TypeVar("T")


def _copied(leaf: object) -> object:
    return Tensor(leaf)._copy() if is_array(leaf) else leaf


class _NativeSession(Handle, struct="ts_session", kind="TracingSession"):
    pass


class TracingSession:
    """Records the operators that this thread runs inside a `with` block.

    `model` is the `nn.Module` whose parameters and buffers the trace may use. With `strict`, a
    dict output is an error and a list output a finding. `force_outplace` records in-place
    operators as their out-of-place forms.
    """

    _quiet = False
    _keeps_graph = True

    def __init__(
        self, model: object = None, strict: bool = True, force_outplace: bool = False
    ) -> None:
        is_compiled = native_module(model) is not None
        if not (model is None or is_compiled or is_nn_module(model)):
            raise wrong_type("model", "an nn.Module or None", model)
        self._model = None if is_compiled else model
        self._state = TracingState()
        self._state.strict = strict
        self._state.force_outplace = force_outplace
        self._activation: Activation | None = None
        self._native: _NativeSession | None = None
        self._finished: tuple[Graph, Module | None] | None = None
        self._input_names = {"self"}
        self._buffers: list[HeldBuffer] = []

    def __enter__(self) -> TracingSession:
        if self._activation is not None:
            raise TraceError("a session records once and cannot be nested: make a new one")
        entries, self._buffers = mirror(self._model)
        modules = Variables(entries)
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
                self._report_replaced_buffers(activation)
                self._finished = take(lib.ts_session_finish(native._ptr, self._keeps_graph))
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

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Operators in this block are not recorded, so their results are constants to the trace."""
        _, activation = self._recording()
        pausing = check(lib.ts_activation_set_paused(activation._ptr, True))
        try:
            yield
        finally:
            if pausing and not activation.closed:
                check(lib.ts_activation_set_paused(activation._ptr, False))

    def splice(self, op_name: str, inputs: Sequence[object], outputs: T) -> T:
        """Records that an operator computes `outputs` from `inputs`, and returns the outputs.

        Trailing arguments with defaults may be left out. The operator is run once on copies, and
        a TraceError is raised if it does not exist, does not fit or gives other values.
        """
        from torchshim.tracing.compare import difference

        native, _ = self._recording()
        if not isinstance(inputs, (list, tuple)):
            raise wrong_type("inputs", "a list of the operator's arguments", inputs)
        arguments = Variables(tuple(inputs))
        operation = take(lib.ts_session_operator(native._ptr, *utf8("op_name", op_name), arguments))
        with self.paused():
            try:
                computed = ExecutionPlan(operation)(*map_leaves(_copied, inputs))
            except TorchError as error:
                cause = str(error).splitlines()[-1]
                raise TraceError(f"{op_name} fails on these inputs: {cause}") from error
            if problem := difference(outputs, computed):
                raise TraceError(f"{op_name} does not compute what was spliced in: {problem}")
            if not op_name.endswith("_"):
                outputs = map_leaves(self._unknown_view, outputs)
        check(lib.ts_session_splice(native._ptr, operation._ptr, arguments, Variables(outputs)))
        return outputs

    def _unknown_view(self, leaf: Any) -> Any:
        """A tensor that the trace knows must keep its meaning, so a new role gets a new view."""
        return leaf.view_as(leaf) if is_torch(leaf) and self._state.has_value(leaf) else leaf

    def _report_replaced_buffers(self, activation: Activation) -> None:
        for owner, name, tensor in self._buffers:
            if owner._buffers.get(name) is not tensor:
                activation.listener.hear(
                    f"{type(owner).__name__} replaced its buffer {name!r}, which a trace does not "
                    "repeat: update it in place instead",
                    sys._getframe(),
                )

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
