"""Tells the shim where each submodule's call begins and ends, so that it can become a method."""

from __future__ import annotations

import inspect
import keyword
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torchshim._common.torch_internals import is_nn_module, is_torch
from torchshim._workarounds import module_calls
from torchshim.jit.module_builder import ModuleBuilder
from torchshim.tracing.mirror import Mirror

_MAX_DEPTH = 8
_MAX_ITEMS = 1000


def parameter_names(function: Any) -> tuple[list[str], list[str]]:
    """The names that take positional arguments, and all names."""
    try:
        signature = inspect.signature(function.forward if is_nn_module(function) else function)
    except (ValueError, TypeError):  # a built-in
        return [], []
    parameters = signature.parameters.values()
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return positional, list(signature.parameters)


def is_script_scalar(value: object) -> bool:
    return type(value) in (bool, float, str) or (type(value) is int and abs(value) < 2**63)


def _typed(value: Any, is_result: bool, depth: int = 0) -> Any:
    """The value in a form that has a TorchScript type, with None for each part that has none."""
    if is_torch(value):
        return value
    if not isinstance(value, (tuple, list, dict)) or depth == _MAX_DEPTH or len(value) > _MAX_ITEMS:
        return value if is_result and is_script_scalar(value) else None
    items = list(value.values() if isinstance(value, dict) else value)
    if items and all(map(is_torch, items)):
        if isinstance(value, list):
            return items
        if isinstance(value, dict) and all(type(key) is str for key in value):
            return dict(value.items())
    return tuple(_typed(item, is_result, depth + 1) for item in items)


def _holds_tensors(typed: Any) -> bool:
    return any(map(_holds_tensors, typed)) if isinstance(typed, tuple) else typed is not None


class LayerCalls:
    """Watches this thread from `start` until `stop`, or until nothing refers to it."""

    def __init__(self, builder: ModuleBuilder, mirror: Mirror) -> None:
        self._builder = builder
        self._mirror = mirror
        self._names: dict[object, tuple[list[str], list[str]]] = {}
        run = weakref.WeakMethod(self._run)
        self._watching = threading.get_ident(), lambda *call: (run() or _run_plainly)(*call)
        self._if_dropped = weakref.finalize(self, module_calls.stop_watching, *self._watching)

    def start(self) -> None:
        module_calls.start_watching(*self._watching)

    def stop(self) -> None:
        module_calls.stop_watching(*self._watching)
        self._if_dropped.detach()

    def _arguments(
        self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        """The call's arguments by name, in the signature's order. A skipped one is None."""
        kind = id(layer) if "forward" in vars(layer) else type(layer)
        if kind not in self._names:
            self._names[kind] = parameter_names(layer)
        positional, known = self._names[kind]
        numbered = (f"argument_{i + 1}" for i in range(len(positional), len(args)))
        named = dict(zip([*positional, *numbered], args, strict=False))
        if kwargs:
            for name in [*positional[len(args) :], *filter(kwargs.__contains__, known), *kwargs]:
                named[f"{name}_" if keyword.iskeyword(name) else name] = kwargs.get(name)
        return {name: _typed(value, False) for name, value in named.items()}

    def _run(
        self, layer: Any, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        position = self._mirror.positions.get(id(layer))
        if position is None or self._builder.closed:
            return call(*args, **kwargs)
        arguments = self._arguments(layer, args, kwargs)
        if sum(map(_holds_tensors, arguments.values())) < len(args) + len(kwargs):
            self._mirror.specialized.add(position)
        number = self._builder.enter_layer(position, arguments)
        result = call(*args, **kwargs)
        if number and not self._builder.closed:
            self._builder.leave_layer(number, _typed(result, True))
        return result


def _run_plainly(
    layer: Any, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    return call(*args, **kwargs)
