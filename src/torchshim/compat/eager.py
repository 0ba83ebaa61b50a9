"""The functions that need a compiler in torch, and here run their code as Python."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, TypeVar

from torchshim._common.torch_internals import is_nn_module
from torchshim.compat.archives import refuse_saving
from torchshim.compat.torch_internals import keep_class_uncompiled, set_compiled_form

T = TypeVar("T")


def script(
    obj: Any,
    optimize: None = None,
    _frames_up: int = 0,
    _rcb: Callable[[str], Any] | None = None,
    example_inputs: object = None,
) -> Any:
    """A copy of a module or function that runs as Python, but behaves as if it were compiled.

    The copy of a module shares its tensors. Saving it as TorchScript raises TypeError.
    """
    from torchshim.compat.scripted.functions import ScriptedFunction, prepared
    from torchshim.compat.scripted.modules import scripted_copy, scripted_object

    if is_nn_module(obj):
        return scripted_copy(obj)
    obj = prepared(obj)
    if inspect.ismethod(obj):
        return MethodType(script(obj.__func__), obj.__self__)
    if type(obj) is not FunctionType:
        return scripted_object(obj)
    set_compiled_form(scripted := ScriptedFunction(obj), obj)  # as torch does for its own
    return scripted


def script_method(fn: Any) -> Any:
    """As `script`. The method's class becomes an ordinary module, whose layers are scripted."""
    from torchshim.compat.scripted.functions import ScriptedFunction
    from torchshim.compat.scripted.modules import LayerScripter

    namespace = sys._getframe(1).f_locals
    if "__qualname__" in namespace:  # the body of a class
        keep_class_uncompiled(namespace)
        namespace.setdefault("_torchshim_layer_scripter", LayerScripter())
        for name in ("save", "save_to_buffer"):
            namespace.setdefault(name, refuse_saving)
    return ScriptedFunction(fn) if type(fn) is FunctionType else fn


def interface(obj: T) -> T:
    """Returns the class itself."""
    return obj


@functools.cache
def _finished_future() -> Any:
    import torch

    class FinishedFuture(torch.futures.Future[Any]):
        def wait(self) -> Any:
            return self.value()  # torch's would look for the future in the trace

    return FinishedFuture


def fork(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `func` at once, as torch's does outside TorchScript, and returns a finished future."""
    future = _finished_future()()
    future.set_result(func(*args, **kwargs))
    return future


def wait(future: Any) -> Any:
    """The future's result."""
    return future.wait()
