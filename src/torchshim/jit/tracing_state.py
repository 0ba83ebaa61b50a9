"""`torch::jit::tracer::TracingState`."""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from collections.abc import Iterator

from torchshim._checks import flag, instance, integer, utf8
from torchshim._frames import library_prefixes, user_stacklevel
from torchshim._native import _ffi
from torchshim._native.handle import DefaultConstructible, Handle
from torchshim._native.library import check, constants, lib, take, take_typed
from torchshim._native.request import Opaque, Request
from torchshim.errors import TraceError
from torchshim.jit import warning_listener
from torchshim.jit.ir import Graph, Node, Value
from torchshim.jit.variables import Variables

MAX_NODE_OUTPUTS = 65_535  # the interpreter counts them in 16 bits

# libtorch's errors that are about the trace rather than the user's program.
_ADVICE = {
    "Cannot insert a Tensor that requires grad as a constant": (
        "the traced code used a tensor that requires gradients but is not part of the trace: pass "
        "its model to TracingSession or trace, declare it with session.input, or detach it"
    ),
    "Tracing can't be nested": "traces cannot be nested: trace the inner part beforehand",
    "is not part of the active trace": (
        "the traced code called a torch.jit module: open its archive with torchshim.load instead"
    ),
    "jit/frontend/tracer.cpp": (
        "an earlier call with a traced size failed, which confuses the tracer: let errors leave "
        "the block, or run what may fail under session.paused()"
    ),
}

_this_thread = threading.local()


class Activation(Handle, struct="ts_activation"):
    """Recording on this thread, from construction until `end`."""

    _ptr: _ffi.ts_activation

    def __init__(self, state: TracingState, *, quiet: bool = False) -> None:
        hooks = Request((Opaque(library_prefixes()), Opaque(warning_listener.on_native_warning)))
        self._own(lib.ts_activation_begin(state._ptr, hooks))
        self.listener = warning_listener.Listener(quiet=quiet)
        self._state = state
        _this_thread.state = weakref.ref(state)
        warning_listener.start_listening(self.listener)
        self._stop_listening = weakref.finalize(
            self, warning_listener.stop_listening, self.listener
        )

    def set_paused(self, paused: bool) -> bool:
        """Returns whether that changed anything."""
        return check(lib.ts_activation_set_paused(self._ptr, paused)) == 1

    def end(self, error: BaseException | None) -> None:
        """Raises TraceError if the trace is unusable, or if `error` is really about the trace."""
        problem = take(lib.ts_activation_end(self._ptr))
        self._stop_listening()
        self.close()
        if error is None:
            if problem:
                raise TraceError(problem)
        elif type(error) is RuntimeError:
            for symptom, advice in _ADVICE.items():
                if symptom in str(error):
                    raise TraceError(advice) from error


class TracingState(DefaultConstructible, struct="ts_state"):
    """A graph under construction, and which tensor each of its values stands for.

    Every method works whether or not the state is active, but only on the thread that it is
    active on. Tensors are torch tensors or `Tensor`s, alone or in tuples, lists and dicts.
    """

    _ptr: _ffi.ts_state

    def __init__(self) -> None:
        self._own(lib.ts_state_new())

    @staticmethod
    def current() -> TracingState | None:
        """The state that is recording this thread's operators."""
        found: TracingState | None = take(lib.ts_state_current())
        ours = _this_thread.state() if hasattr(_this_thread, "state") else None
        return ours if found is not None and found == ours else found

    @contextlib.contextmanager
    def activate(self) -> Iterator[TracingState]:
        """Records this thread's operators for the length of the block.

        Raises TraceError on nesting, and at the end if an operator failed on the way.
        """
        activation = Activation(self)
        try:
            yield self
        except BaseException as error:
            activation.end(error)
            raise
        activation.end(None)
        activation.listener.raise_errors()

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
