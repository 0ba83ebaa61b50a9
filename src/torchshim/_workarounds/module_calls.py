"""Wraps each call of an `nn.Module`, hooks included, to trace or to time it.

Torch's own hooks would change the user's model, reach every thread, and miss keyword arguments. But
a module's call first looks for `_compiled_call_impl`, which is None on the class. Only this file
puts a descriptor there. A thread that is tracing gets its watcher from it, and every other thread
gets the DDP recorder's timing wrapper, or None if there is none.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

Watch = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Takes a module, the function that runs it, and the arguments. Returns the call's result."""

watchers: dict[int, Watch] = {}
_timer: Any = None


def _call(watch: Watch, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return watch(module, module._call_impl, args, kwargs)


class _CallOfTracingThread:
    def __get__(self, module: Any, owner: type) -> Callable[..., Any] | None:
        if module is not None and (watch := watchers.get(threading.get_ident())) is not None:
            return functools.partial(_call, watch, module)
        return None if (timer := _timer) is None else timer.__get__(module, owner)


_descriptor = _CallOfTracingThread()


def _update_torch() -> None:
    if (nn := sys.modules.get("torch.nn")) is not None:
        # One statement without a call, so no other thread runs between the test and the store.
        nn.Module._compiled_call_impl = _descriptor if watchers else _timer


def start_watching(thread: int, watch: Watch) -> None:
    watchers[thread] = watch
    _update_torch()


def stop_watching(thread: int, watch: Watch) -> None:
    if watchers.get(thread) is watch:
        watchers.pop(thread, None)
    _update_torch()


def set_timer(descriptor: object) -> None:
    """Installs a descriptor that returns a function to call in place of the module, or None."""
    global _timer
    _timer = descriptor
    _update_torch()
