"""`torch::jit::tracer::TracingState`."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable

from torchshim._common.argument_checks import flag, instance, integer, utf8
from torchshim._common.stack_frames import user_stacklevel
from torchshim._common.uninterrupted_exit import UninterruptedExit
from torchshim._native import _ffi
from torchshim._native.handle import DefaultConstructible
from torchshim._native.library import check, constants, lib, take, take_typed
from torchshim._workarounds import autograd_calls
from torchshim.errors import TraceError
from torchshim.jit import warning_listener
from torchshim.jit.activation import Activation, activated_state
from torchshim.jit.ir import Graph, Node, Value
from torchshim.jit.variables import Variables

MAX_NODE_OUTPUTS = 65_535  # the interpreter counts them in 16 bits


class _Activating(contextlib.ContextDecorator):
    """What `TracingState.activate` returns."""

    _activation: Activation | None = None

    def __init__(self, state: TracingState) -> None:
        self._state = state
        self._stop_watching: Callable[[], object] | None = None

    def _recreate_cm(self) -> _Activating:
        return _Activating(self._state)

    def __enter__(self) -> TracingState:
        if self._activation is not None:
            raise TraceError("traces cannot be nested, and each needs its own call of activate()")
        self._activation = Activation(self._state)
        try:
            self._activation.begin()
            watching = threading.get_ident(), autograd_calls.Watcher()
            self._stop_watching = functools.partial(autograd_calls.stop_watching, *watching)
            weakref.finalize(self, self._stop_watching)
            autograd_calls.start_watching(*watching)
            return self._state
        except BaseException:
            self._abandon()
            raise

    def _exit(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._activation is not None:
            self._activation.end(error)
            if error is None:
                self._activation.listener.raise_errors()

    def _abandon(self) -> None:
        if self._activation is not None:
            self._activation.abandon()
            if self._activation.closed and self._stop_watching is not None:
                self._stop_watching()

    __exit__ = UninterruptedExit()


class TracingState(DefaultConstructible, struct="ts_state"):
    """A graph under construction, and which tensor each of its values stands for.

    Every method works whether or not the state is active. While it is active, other threads that
    use it get a TraceError. Tensors are torch tensors or `Tensor`s, alone or in tuples, lists and
    dicts.
    """

    _ptr: _ffi.ts_state

    def __init__(self) -> None:
        self._own(lib.ts_state_new())

    @staticmethod
    def current() -> TracingState | None:
        """The state that is recording this thread's operators."""
        found: TracingState | None = take(lib.ts_state_current())
        ours = activated_state()
        return ours if found is not None and found == ours else found

    def activate(self) -> _Activating:
        """Records this thread's operators for the length of the block.

        Raises TraceError on nesting, and at the end if an operator failed on the way.
        """
        return _Activating(self)

    @property
    def graph(self) -> Graph:
        """The live graph. Setting it forgets the recorded values."""
        return take_typed(lib.ts_state_graph(self._ptr))

    @graph.setter
    def graph(self, graph: Graph) -> None:
        check(lib.ts_state_set_graph(self._ptr, instance("graph", graph, Graph)._ptr))

    @property
    def warn(self) -> bool:
        """Whether the tracer warns when a tensor's value leaks into Python."""
        return check(lib.ts_state_warn(self._ptr)) == 1

    @warn.setter
    def warn(self, on: bool) -> None:
        check(lib.ts_state_set_flag(self._ptr, constants.TS_WARN, flag("warn", on)))

    @property
    def strict(self) -> bool:
        """Whether a dict output is an error, and a list output a warning."""
        return check(lib.ts_state_strict(self._ptr)) == 1

    @strict.setter
    def strict(self, on: bool) -> None:
        check(lib.ts_state_set_flag(self._ptr, constants.TS_STRICT, flag("strict", on)))

    @property
    def force_outplace(self) -> bool:
        """Whether in-place operators are recorded as their out-of-place forms."""
        return check(lib.ts_state_force_outplace(self._ptr)) == 1

    @force_outplace.setter
    def force_outplace(self, on: bool) -> None:
        check(
            lib.ts_state_set_flag(
                self._ptr, constants.TS_FORCE_OUTPLACE, flag("force_outplace", on)
            )
        )

    def enter_frame(self) -> None:
        """Opens a scope for the values that are set from now on."""
        check(lib.ts_state_enter_frame(self._ptr))

    def leave_frame(self) -> None:
        """Forgets the innermost scope's values. Raises TraceError if none is open."""
        check(lib.ts_state_leave_frame(self._ptr))

    def set_value(self, tensor: object, value: Value) -> None:
        """Records that `value` computes `tensor`. Raises TypeError if their types differ."""
        check(
            lib.ts_state_set_value(
                self._ptr, Variables(tensor), instance("value", value, Value)._ptr
            )
        )

    def del_value(self, tensor: object) -> None:
        """Forgets a tensor, so that a later use makes a constant of it."""
        check(lib.ts_state_del_value(self._ptr, Variables(tensor)))

    def has_value(self, tensor: object) -> bool:
        """Whether the tensor is known. It is False for a container."""
        return check(lib.ts_state_has_value(self._ptr, Variables(tensor))) == 1

    def get_value(self, tensor: object) -> Value:
        """The tensor's value. An unknown one becomes a constant over the same memory.

        Raises TraceError for an unknown tensor that requires gradients.
        """
        return take_typed(lib.ts_state_get_value(self._ptr, Variables(tensor)))

    def get_output(self, tensor: object, i: int) -> Value:
        """The value for output number `i`. Raises TraceError if the trace never saw it."""
        value: Value = take(lib.ts_state_get_output(self._ptr, Variables(tensor), integer("i", i)))
        if "[]" in value.type and self.strict and self.warn:
            message = "a list output fixes its length: return a tuple, or set strict to False"
            category = warning_listener.warning_category()
            warnings.warn(message, category, stacklevel=user_stacklevel())
        return value

    def create_node(self, op_name: str, num_outputs: int) -> Node:
        """A node such as "aten::relu" that is not yet inserted. Its outputs start as Tensors."""
        outputs = integer("num_outputs", num_outputs, 0, MAX_NODE_OUTPUTS)
        reply = lib.ts_state_create_node(self._ptr, *utf8("op_name", op_name), outputs)
        return take_typed(reply)

    def insert_node(self, node: Node) -> None:
        """Appends a node. Raises ValueError if it is inserted already or from another graph."""
        check(lib.ts_state_insert_node(self._ptr, instance("node", node, Node)._ptr))

    def _summary(self) -> str:
        return self.graph._summary()
