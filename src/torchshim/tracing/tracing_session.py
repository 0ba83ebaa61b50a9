"""Tracing the code in a `with` block: `TracingSession`."""

from __future__ import annotations

import contextlib
import keyword
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torchshim._common.argument_checks import instance, wrong_type
from torchshim._common.torch_internals import is_nn_module, is_torch
from torchshim._common.trees import map_leaves
from torchshim._common.uninterrupted_exit import UninterruptedExit, call_then_clean_up
from torchshim._workarounds.shared_buffers import keep_shared
from torchshim.errors import TorchError, TraceError
from torchshim.jit.activation import Activation
from torchshim.jit.execution_plan import ExecutionPlan
from torchshim.jit.ir import Graph
from torchshim.jit.module import Module
from torchshim.jit.module_builder import ModuleBuilder
from torchshim.jit.sharing import native_module
from torchshim.jit.tracing_state import TracingState
from torchshim.tensor import Tensor, is_array
from torchshim.tracing.assignments import Assignments
from torchshim.tracing.autograd_effects import AutogradEffects
from torchshim.tracing.grad_flags import GradFlags
from torchshim.tracing.layer_calls import LayerCalls
from torchshim.tracing.mirror import Mirror
from torchshim.tracing.trace_finding import TraceFinding

T = TypeVar("T")


def _copied(leaf: object) -> object:
    return Tensor(leaf).copy() if is_array(leaf) else leaf


class TracingSession:
    """Records the operators that this thread runs inside a `with` block.

    `model` is the `nn.Module` whose parameters and buffers the trace may use. With `strict`, a
    dict output is an error and a list output a finding. `force_outplace` records in-place
    operators as their out-of-place forms.
    """

    _quiet = False
    _keeps_graph = True
    _method = "forward"
    _call_again: Callable[[], object] | None = None
    """Runs the traced code once more. It is None for a `with` block, which cannot be repeated."""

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
        self._builder: ModuleBuilder | None = None
        self._finished: tuple[Graph, Module | None] | None = None
        self._input_names = {"self"}
        self._assignments: Assignments | None = None
        self._grad_flags = GradFlags()
        self._watchers: list[AutogradEffects | LayerCalls] = []

    def __enter__(self) -> TracingSession:
        if self._activation is not None:
            raise TraceError("a session records once and cannot be nested: make a new one")
        if (torch := sys.modules.get("torch")) is not None:
            # A weight that autocast has cast before the trace would be a constant to it.
            torch.clear_autocast_cache()
        self._assignments = self._model_assignments()
        self._assignments.begin()
        mirror = self._assignments.mirror
        activation = Activation(self._state, quiet=self._quiet)
        try:
            activation.begin()
            self._activation = activation
            self._builder = self._new_builder(activation, mirror)
            self._watchers.append(
                AutogradEffects(self._builder, activation.listener, self._grad_flags)
            )
            if len(mirror.layers) > 1:
                self._watchers.append(LayerCalls(self._builder, mirror))
            for watcher in self._watchers:
                watcher.start()
            return self
        except BaseException:
            activation.abandon()
            self._abandon()
            raise

    def _model_assignments(self) -> Assignments:
        return Assignments(Mirror(self._model))

    def _new_builder(self, activation: Activation, mirror: Mirror) -> ModuleBuilder:
        return ModuleBuilder(activation, mirror.entries, self._model is not None)

    def _exit(self, kind: object, error: BaseException | None, traceback: object) -> None:
        builder, activation, assignments = self._builder, self._activation, self._assignments
        if builder is None or activation is None or assignments is None:
            return
        activation.end(error)
        if error is None:
            self._stop_watchers()
            model = assignments.mirror.layers[-1:]
            for block in self._grad_flags.really_enabled(self._call_again, model):
                builder.enable_grad_block(block)
            assignments.repeat(builder, activation.listener, self._call_again)
            self._finished = builder.finish(self._method, keep_graph=self._keeps_graph)
            keep_shared(assignments.mirror.layers)

    def _stop_watchers(self) -> None:
        while self._watchers:
            self._watchers[-1].stop()
            self._watchers.pop()

    def _abandon(self) -> None:
        if self._activation is None:
            return
        self._activation.abandon()
        # The activation stays open if this is another thread, since its own may still finish it.
        if self._activation.closed:
            self._stop_watchers()
        if self._activation.closed and self._builder is not None:
            self._builder.close()
            self._builder = None

    __exit__ = UninterruptedExit()

    def _call_recording(self, function: Callable[[], T]) -> T:
        def call() -> T:
            with self:
                return function()

        # An exception from a debugger or signal handler can come between a block and its __exit__.
        return call_then_clean_up(self._abandon, call)

    def _recording(self) -> tuple[ModuleBuilder, Activation]:
        if self._builder is None or self._activation is None:
            raise TraceError("the session is not recording: do this inside its `with` block")
        return self._builder, self._activation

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

        Use the returned value instead of `example`. It holds the same tensors, with two exceptions:
        a tensor that the trace already knows is replaced by a view of it, and a plain attribute of
        the model by a copy.
        """
        builder, _ = self._recording()
        name = self._new_input_name(name)
        if held := self._assignments and self._assignments.held_among(example):
            with self.paused():
                example = map_leaves(lambda x: x.clone() if id(x) in held else x, example)
        bound = iter(builder.add_input(name, example))
        self._input_names.add(name)

        def replacement(given: object) -> object:
            tensor = next(bound)
            if isinstance(given, Tensor):
                return given if given == tensor else tensor
            return tensor.torch()

        declared: T = map_leaves(replacement, example)
        return declared

    def _fixed_input(self, value: T, name: str | None) -> T:
        """Declares an input that the module accepts only with this value."""
        builder, _ = self._recording()
        name = self._new_input_name(name)
        builder.add_fixed_input(name, value)
        self._input_names.add(name)
        return value

    def output(self, result: T) -> T:
        """Declares the next output and returns it. Several outputs make a tuple.

        Raises TraceError if the trace never saw one of its tensors.
        """
        builder, _ = self._recording()
        builder.add_output(result)
        return result

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Operators in this block are not recorded, so their results are constants to the trace."""
        _, activation = self._recording()
        pausing = activation.set_paused(True)
        try:
            yield
        finally:
            if pausing and not activation.closed:
                activation.set_paused(False)

    def splice(self, op_name: str, inputs: Sequence[object], outputs: T) -> T:
        """Records that an operator computes `outputs` from `inputs`, and returns the outputs.

        Trailing arguments with defaults may be left out. The operator is run once on copies, and
        a TraceError is raised if it does not exist, does not fit or gives other values.
        """
        from torchshim.tracing.agreement import difference

        builder, _ = self._recording()
        if not isinstance(inputs, (list, tuple)):
            raise wrong_type("inputs", "a list of the operator's arguments", inputs)
        arguments = tuple(inputs)
        operation = builder.operation(op_name, arguments)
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
        builder.splice(operation, arguments, outputs)
        return outputs

    def _unknown_view(self, leaf: Any) -> Any:
        """A view of a tensor that the trace knows, so that the tensor keeps its graph value."""
        return leaf.view_as(leaf) if is_torch(leaf) and self._state.has_value(leaf) else leaf

    def _raise_warning_errors(self) -> None:
        if self._activation is not None:
            self._activation.listener.raise_errors()

    @property
    def state(self) -> TracingState:
        return self._state

    @property
    def graph(self) -> Graph:
        """The live graph while recording, and the cleaned-up trace afterwards. Both are flat.

        Its first input is the module, if there is a model or a module was called.
        """
        return self._state.graph if self._finished is None else Graph.cast(self._finished[0])

    @property
    def findings(self) -> list[TraceFinding]:
        """The tracer's warnings so far, whatever the warning filters say."""
        return (
            []
            if self._activation is None
            else [
                TraceFinding("tracer_warning", *heard) for heard in self._activation.listener.heard
            ]
        )

    @property
    def module(self) -> Module:
        """The trace as a module over the model's own parameters and buffers.

        Raises TraceError unless the block has declared an output and ended without an error.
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
        status = "recording" if self._builder else "finished" if self._finished else "failed"
        return f"<TracingSession {status}, {len(self.findings)} findings>"
