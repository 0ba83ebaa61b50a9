"""Replacing other libraries' functions with probes, and restoring them."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch._C._dynamo import eval_frame

from torchshim._common.torch_internals import hidden_from_dynamo


def pass_through_compiler(probe: Any) -> Any:
    """`torch.compile` skips the probe itself, and still compiles the call that it wraps."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.DEFAULT)
    eval_frame.set_code_exec_strategy(probe.__code__, strategy)
    return probe


class _NativeMethod:
    """Gives the probe, except to instances of Python subclasses.

    For those, pybind would mistake the probe for an override and recurse forever.
    """

    def __init__(self, native: type, probe: Any, original: Any) -> None:
        self._native, self._probe, self._original = native, probe, original

    @hidden_from_dynamo
    def __get__(self, instance: Any, owner: type) -> Any:
        is_native = instance is None or type(instance) is self._native
        return (self._probe if is_native else self._original).__get__(instance, owner)


class Patches(contextlib.ExitStack):
    """Closing it undoes them."""

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        missing = object()
        original = vars(owner).get(name, missing)

        def restore() -> None:
            if vars(owner).get(name) is not replacement:
                return  # somebody has wrapped ours, which from now on only passes calls through
            if original is missing:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        setattr(owner, name, replacement)
        self.callback(restore)

    def wrap(self, owner: Any, name: str, make_probe: Callable[..., Any], *more: Any) -> None:
        original = getattr(owner, name)
        probe = pass_through_compiler(make_probe(original, *more))
        self.replace(owner, name, functools.wraps(original)(probe))

    def wrap_virtual(
        self, owner: type, name: str, make_probe: Callable[..., Any], *more: Any
    ) -> None:
        """For a C++ method that Python classes may override."""
        probe = pass_through_compiler(make_probe(getattr(owner, name), *more))
        functools.update_wrapper(probe, getattr(owner, name))
        self.replace(owner, name, _NativeMethod(owner, probe, inspect.getattr_static(owner, name)))
