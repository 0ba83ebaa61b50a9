"""Records what the traced code tells autograd: its grad modes, and its uses of `Tensor.data`.

It also warns where a tensor leaves torch through DLPack.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torchshim._common.torch_internals import is_torch
from torchshim._workarounds import autograd_calls
from torchshim.errors import TraceError
from torchshim.jit.module_builder import ModuleBuilder
from torchshim.jit.tracing_state import TracingState
from torchshim.jit.warning_listener import WarningListener
from torchshim.tensor import Tensor
from torchshim.tracing.grad_flags import GradFlags

_LEFT_THROUGH_DLPACK = (
    "Handing a tensor over through DLPack might cause the trace to be incorrect: whatever is made "
    "from it will be a constant, so compute it with torch operators, or splice it in"
)


class _Block(NamedTuple):
    """A stretch of code with one grad mode. Block number 0 runs in the caller's mode."""

    number: int = 0
    enabled: bool = True
    replaced: _Block | None = None
    """After `set_grad_enabled` without `with`, the earlier block that the next call may restore."""


def _enables(manager: Any) -> bool:
    if is_torch(manager, "inference_mode"):
        return not manager.mode
    return (
        manager.mode if is_torch(manager, "set_grad_enabled") else is_torch(manager, "enable_grad")
    )


def _is_same_view(first: Any, second: Any) -> bool:
    ours, theirs = Tensor(first), Tensor(second)
    facts = ("data_address", "shape", "dtype", "device")
    return (
        ours.data_address != 0
        and all(getattr(ours, fact) == getattr(theirs, fact) for fact in facts)
        and first.stride() == second.stride()
    )


class AutogradEffects(autograd_calls.Watcher):
    """Watches this thread from `start` until `stop`, or until nothing refers to the builder."""

    def __init__(self, builder: ModuleBuilder, listener: WarningListener, flags: GradFlags) -> None:
        self._builder = weakref.ref(builder)
        self._thread = threading.get_ident()
        self._if_dropped = weakref.finalize(
            builder, autograd_calls.stop_watching, self._thread, self
        )
        self._listener, self._flags = listener, flags
        self._began_enabled = "torch" not in sys.modules or sys.modules["torch"].is_grad_enabled()
        self._numbers = itertools.count(1)
        self._block = _Block()
        self._outside: weakref.WeakKeyDictionary[Any, _Block] = weakref.WeakKeyDictionary()

    def start(self) -> None:
        autograd_calls.start_watching(self._thread, self)

    def stop(self) -> None:
        autograd_calls.stop_watching(self._thread, self)
        self._if_dropped.detach()

    def _switch(self, block: _Block) -> None:
        self._block = block
        if (builder := self._builder()) and not builder.closed:
            builder.enter_grad_block(block.number, block.enabled)

    def _after_plain_call(self, enabled: bool) -> _Block:
        """The block that follows a call of `set_grad_enabled` without `with`.

        Under an outer `no_grad`, switching gradients off and restoring the old mode both pass
        False. So there, every second call is taken to restore the mode.
        """
        replaced = self._block.replaced
        if self._began_enabled or (enabled and replaced):
            return _Block(next(self._numbers), enabled)
        return replaced or _Block(next(self._numbers), enabled, self._block)

    def call(
        self, member: str, original: Callable[..., Any], manager: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        before = self._block
        result = super().call(member, original, manager, *args, **kwargs)
        if member == "__dlpack__":
            if TracingState.current() is not None:  # the trace is not paused
                self._listener.hear(_LEFT_THROUGH_DLPACK, sys._getframe())
        elif member == "__init__":  # only set_grad_enabled acts here, so it needs no `with`
            self._outside[manager] = before
            self._switch(self._after_plain_call(manager.mode))
        elif member == "__enter__":
            self._outside.setdefault(manager, before)
            self._switch(_Block(next(self._numbers), _enables(manager)))
            if not self._began_enabled and is_torch(manager, "set_grad_enabled"):
                self._flags.note(self._block.number, manager.mode)
        else:  # __exit__, or the __call__ that makes set_grad_enabled a decorator
            self._switch(self._outside.pop(manager, before))
        return result

    def _record(self, operator: str, arguments: tuple[Any, ...], result: Any) -> None:
        # Splicing fails if the trace is paused, or if the tensor requires gradients and is unknown
        # to the trace. In the second case, its data enters the trace as a constant.
        with contextlib.suppress(TraceError):
            if (builder := self._builder()) and not builder.closed:
                builder.splice(builder.operation(operator, arguments), arguments, result)

    def got_data(self, tensor: Any, data: Any) -> None:
        self._record("prim::data", (tensor,), data)

    def setting_data(self, tensor: Any, data: Any) -> None:
        # `x.data *= 2` ends by assigning x its own memory, which needs no operator.
        if is_torch(data) and not _is_same_view(tensor, data):
            self._record("aten::set_data", (tensor, data.data if data.requires_grad else data), ())
