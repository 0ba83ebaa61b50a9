"""The copy of one layer that torch's compiler is given, with a type for each attribute."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import sys
import textwrap
import typing
from typing import Any

import torch

_Types = frozenset[tuple[str, Any]]
_NUMBERED = (torch.layout, torch.memory_format)


def _declared_types(cls: type) -> dict[str, Any]:
    """Collects and evaluates the annotations of all bases. The compiler does neither."""
    found: dict[str, Any] = {}
    for base in reversed(cls.__mro__[: cls.__mro__.index(torch.nn.Module)]):
        names = vars(sys.modules[base.__module__]) if base.__module__ in sys.modules else {}
        for name, declared in inspect.get_annotations(base).items():
            with contextlib.suppress(NameError):  # a name that only a type checker imports
                found[name] = eval(declared, names) if isinstance(declared, str) else declared
    return {name: _as_script_type(each) for name, each in found.items() if not _is_layer(each)}


def _is_layer(declared: Any) -> bool:
    """The compiler finds a layer's type itself, and rejects any declaration but an interface."""
    classes = (each for each in typing.get_args(declared) or [declared] if inspect.isclass(each))
    return any(
        torch.nn.Module in each.__mro__ and not hasattr(each, "__torch_script_interface__")
        for each in classes
    )


def _as_script_type(declared: Any) -> Any:
    options = typing.get_args(declared) or (declared,)
    if any(each in _NUMBERED for each in options):
        return int | None if type(None) in options else int
    return declared


@functools.lru_cache(maxsize=1024)
def _assigned_attributes(function: Any) -> frozenset[str]:
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    stores = (node for node in ast.walk(tree) if isinstance(getattr(node, "ctx", 0), ast.Store))
    return frozenset(node.attr for node in stores if isinstance(node, ast.Attribute))


def _implied_types(layer: Any, methods: list[str]) -> _Types:
    """Tensor types for empty lists, and for buffers that are None but get assigned.

    The compiler rejects any use that does not fit the assumed type.
    """
    functions = filter(inspect.isfunction, (getattr(type(layer), name) for name in methods))
    assigned = frozenset().union(*map(_assigned_attributes, functions))
    types: dict[str, Any] = {
        name: torch.Tensor | None
        for name, value in layer._buffers.items()
        if value is None and name in assigned
    }
    for name, value in vars(layer).items():
        if type(value) is list and not value:
            types[name] = list[torch.Tensor]
    return frozenset(types.items())


def _class_attributes(cls: type) -> dict[str, Any]:
    """The immutable class attributes, to set on the instance, where the compiler looks."""
    names = (name for name in dir(cls) if not hasattr(torch.nn.Module, name))
    found = {name: inspect.getattr_static(cls, name) for name in names if name[:2] != "__"}
    return {name: value for name, value in found.items() if _is_constant(value)}


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return type(value) in (bool, int, float, str)


class StandIns:
    """Makes stand-ins from fresh subclasses, because torch caches a compiled type per class."""

    def __init__(self) -> None:
        self._classes: dict[tuple[type, _Types], type] = {}

    def _class(self, cls: type, implied: _Types) -> type:
        if (cls, implied) not in self._classes:
            types = dict(implied) | _declared_types(cls)
            namespace = {"__module__": cls.__module__, "__annotations__": types}
            self._classes[cls, implied] = type(cls.__name__, (cls,), namespace)
        return self._classes[cls, implied]

    def forget(self, cls: type) -> None:
        """Drops a class's subclasses after an error, as their cached types hold a broken method."""
        self._classes = {key: made for key, made in self._classes.items() if key[0] is not cls}

    def of(self, layer: Any, children: dict[str, Any], methods: list[str] | None) -> Any:
        """A stand-in that shares the layer's tensors. `methods` is None for a package's class."""
        cls, state = type(layer), {**vars(layer), "_modules": children}
        if methods is not None:
            state = _class_attributes(cls) | state
            cls = self._class(cls, _implied_types(layer, methods))
            # An archive's plain tensors became buffers outside the `state_dict()`.
            state["_buffers"] = dict(layer._buffers)
            for name in layer._buffers.keys() & layer._non_persistent_buffers_set:
                state[name] = state["_buffers"].pop(name)
        elif cls is torch.nn.Sequential:
            cls = self._class(cls, frozenset())
        stand_in: Any = object.__new__(cls)
        vars(stand_in).update(state)
        return stand_in
