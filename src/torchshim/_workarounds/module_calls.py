"""Sees each call of an `nn.Module` on a thread that is tracing, with the module's hooks inside it.

Torch's own hooks would change the user's model, reach every thread, and miss keyword arguments.
But a module's call first looks for `_compiled_call_impl`, which is None on the class. While a
thread traces, that is a descriptor instead, which still gives None to every other thread.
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


def _call(watch: Watch, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return watch(module, module._call_impl, args, kwargs)


class _CallOfTracingThread:
    def __get__(self, module: Any, owner: type) -> Callable[..., Any] | None:
        watch = watchers.get(threading.get_ident())
        return None if watch is None or module is None else functools.partial(_call, watch, module)


_descriptor = _CallOfTracingThread()


def _update_torch() -> None:
    if (nn := sys.modules.get("torch.nn")) is not None:
        # One statement without a call, so no other thread runs between the test and the store.
        nn.Module._compiled_call_impl = _descriptor if watchers else None


def start_watching(thread: int, watch: Watch) -> None:
    watchers[thread] = watch
    _update_torch()


def stop_watching(thread: int, watch: Watch) -> None:
    if watchers.get(thread) is watch:
        watchers.pop(thread, None)
    _update_torch()
