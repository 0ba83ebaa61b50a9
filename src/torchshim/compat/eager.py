"""The functions that need a compiler in torch, and here leave their code to run as Python."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from torchshim._torch import is_nn_module, keep_class_uncompiled
from torchshim.compat.control_flow import note_scripted

T = TypeVar("T")

_SAVING = ("save", "save_to_buffer")


def cannot_save(model: object) -> TypeError:
    name = getattr(model, "__qualname__", type(model).__name__)
    return TypeError(
        f"cannot save {name} as TorchScript: it is plain Python that runs eagerly, and torchshim's "
        "script() compiles nothing. Save torchshim.compat.trace(model, example) instead, or use "
        "torch.export, or call torchshim.compat.install(prefer='torch') first to get torch's "
        "own compiler"
    )


def _refuse_saving(model: object, /, *args: object, **kwargs: object) -> NoReturn:
    raise cannot_save(model)


class _RefusalIfScripted:
    """Explains `script(model).save(...)`.

    It sits on the class, so that the model's copies and pickles stay as they were. For an instance
    that was never passed to `script`, it acts as if it were not there.
    """

    def __init__(self, cls: type, name: str) -> None:
        self._cls, self._name = cls, name
        self.scripted: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __get__(self, model: Any, owner: type) -> Any:
        if model is not None and self.scripted.get(id(model)) is model:
            return functools.partial(_refuse_saving, model)
        return getattr(super(self._cls, owner if model is None else model), self._name)


def _explain_saving(model: Any, name: str) -> None:
    if inspect.isfunction(model):
        setattr(model, name, functools.partial(_refuse_saving, model))
        return
    cls = type(model)
    if not isinstance(vars(cls).get(name), _RefusalIfScripted):
        setattr(cls, name, _RefusalIfScripted(cls, name))
    vars(cls)[name].scripted[id(model)] = model


def script(
    obj: T,
    optimize: None = None,
    _frames_up: int = 0,
    _rcb: Callable[[str], Any] | None = None,
    example_inputs: object = None,
) -> T:
    """Returns `obj` itself, to run eagerly. Saving it as TorchScript raises TypeError."""
    for name in _SAVING if is_nn_module(obj) or inspect.isfunction(obj) else ():
        if not hasattr(obj, name):
            _explain_saving(obj, name)
    note_scripted(obj)
    return obj


def script_method(fn: T) -> T:
    """Returns `fn` itself, and makes its class an ordinary module, as PYTORCH_JIT=0 does."""
    namespace = sys._getframe(1).f_locals
    if "__qualname__" in namespace:  # the body of a class
        keep_class_uncompiled(namespace)
        for name in _SAVING:
            namespace.setdefault(name, _refuse_saving)
    note_scripted(fn)
    return fn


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
