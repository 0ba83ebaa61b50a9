"""Sees a tracing thread's uses of `no_grad`, its relatives, `Tensor.data` and DLPack.

None of them runs an operator, so libtorch's tracer misses them. Reading the grad mode at each
operator would not do: under an outer `no_grad`, an inner one leaves it as it was. So while a thread
traces, these members of torch's classes are descriptors, which give other threads the originals.
"""

from __future__ import annotations

import functools
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from torchshim._common.dispatcher import switch_tracer_key_off
from torchshim._common.torch_internals import is_torch, is_tracing


class Watcher:
    """By itself it records nothing, and only prevents a crash."""

    def call(
        self, member: str, original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Runs `original`, a method of `owner`: a tensor or a grad mode's context manager."""
        result = original(owner, *args, **kwargs)
        # A failed operator ends the trace, but leaving inference mode restores the tracer's
        # dispatch key. The next custom operator would then read a null state, and crash.
        if member == "__exit__" and is_torch(owner, "inference_mode") and not is_tracing():
            switch_tracer_key_off()
        return result

    def got_data(self, tensor: Any, data: Any) -> None:
        """Called after `tensor.data` was read."""

    def setting_data(self, tensor: Any, data: Any) -> None:
        """Called before `tensor.data` is assigned."""


watchers: dict[int, Watcher] = {}


class _Method:
    def __init__(self, name: str, original: Any) -> None:
        self.original = original

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            watcher = watchers.get(threading.get_ident())
            call = functools.partial(watcher.call, name, original) if watcher else original
            return call(*args, **kwargs)

        def watched(*args: Any, **kwargs: Any) -> Any:
            return dispatch(*args, **kwargs)

        # Torch's compiler reads the original's source, but looks its names up in the wrapper's
        # globals. So the wrapper gets the original's globals.
        twin = types.FunctionType(
            watched.__code__, original.__globals__, closure=watched.__closure__
        )
        self._watched = functools.update_wrapper(twin, original)

    def __get__(self, manager: Any, owner: type | None = None) -> Any:
        function: Any = self._watched if threading.get_ident() in watchers else self.original
        return function.__get__(manager, owner)


class _Data:
    def __init__(self, original: Any) -> None:
        self.original = original

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        if tensor is None:
            return self.original
        data = self.original.__get__(tensor, owner)
        if watcher := watchers.get(threading.get_ident()):
            watcher.got_data(tensor, data)
        return data

    def __set__(self, tensor: Any, data: Any) -> None:
        if watcher := watchers.get(threading.get_ident()):
            watcher.setting_data(tensor, data)
        self.original.__set__(tensor, data)


@functools.cache
def _overrides(torch: Any) -> list[tuple[type, str, _Method | _Data]]:
    managers = torch.no_grad, torch.enable_grad, torch.set_grad_enabled, torch.inference_mode
    members = [(manager, name) for manager in managers for name in ("__enter__", "__exit__")]
    members += [(torch.set_grad_enabled, "__init__"), (torch.set_grad_enabled, "__call__")]
    members += [(torch.Tensor, "__dlpack__")]
    return [
        (torch.Tensor, "data", _Data(torch.Tensor.data)),
        *((owner, name, _Method(name, getattr(owner, name))) for owner, name in members),
    ]


def _update_torch() -> None:
    if (torch := sys.modules.get("torch")) is not None:
        for owner, name, override in _overrides(torch):
            # The test and the store have no call between them, so no other thread runs there.
            setattr(owner, name, override if watchers else override.original)


def start_watching(thread: int, watcher: Watcher) -> None:
    watchers[thread] = watcher
    _update_torch()


def stop_watching(thread: int, watcher: Watcher) -> None:
    if watchers.get(thread) is watcher:
        watchers.pop(thread, None)
    _update_torch()
