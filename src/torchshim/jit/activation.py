"""Switching the tracer on and off for a thread."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from torchshim._common.stack_frames import library_prefixes
from torchshim._native import _ffi
from torchshim._native.handle import Handle
from torchshim._native.library import check, lib, take
from torchshim._native.request import Opaque, Request
from torchshim._workarounds import tensor_warnings
from torchshim.errors import TraceError
from torchshim.jit.warning_listener import WarningListener, on_native_warning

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


def activated_state() -> Any:
    """The `TracingState` that this thread last began to record into, if it is still alive."""
    return _this_thread.state() if hasattr(_this_thread, "state") else None


class Activation(Handle, struct="ts_activation"):
    """Recording into a `TracingState` on this thread, from `begin` until `end` or `abandon`."""

    _ptr: _ffi.ts_activation

    def __init__(self, state: Any, *, quiet: bool = False) -> None:
        hooks = Request((Opaque(library_prefixes()), Opaque(on_native_warning)))
        self._own(lib.ts_activation_new(state._ptr, hooks))
        self.listener = WarningListener(quiet=quiet)
        self._state = state
        self._listening = threading.get_ident(), self.listener.hear
        self._if_dropped = weakref.finalize(self, tensor_warnings.stop_listening, *self._listening)

    def begin(self) -> None:
        """Raises TraceError if the thread is tracing already."""
        check(lib.ts_activation_begin(self._ptr))
        _this_thread.state = weakref.ref(self._state)
        tensor_warnings.start_listening(self.listener.hear)

    def set_paused(self, paused: bool) -> bool:
        """Returns whether that changed anything."""
        return check(lib.ts_activation_set_paused(self._ptr, paused)) == 1

    def end(self, error: BaseException | None) -> None:
        """Raises TraceError if the trace is unusable, or if `error` is really about the trace."""
        problem = take(lib.ts_activation_end(self._ptr))
        self.abandon()
        if error is None:
            if problem:
                raise TraceError(problem)
        elif type(error) is RuntimeError:
            for symptom, advice in _ADVICE.items():
                if symptom in str(error):
                    raise TraceError(advice) from error

    def abandon(self) -> None:
        """Stops recording, even if `begin` was interrupted. On another thread it does nothing."""
        if not self.closed and check(lib.ts_activation_abandon(self._ptr)):
            tensor_warnings.stop_listening(*self._listening)
            self._if_dropped.detach()
            self.close()
