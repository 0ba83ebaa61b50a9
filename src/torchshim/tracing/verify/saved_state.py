"""Saves and restores the state that a forward pass may change."""

from __future__ import annotations

import contextlib
import inspect
import operator
from collections import deque
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from torchshim.jit.module import Module
from torchshim.jit.objects import Object
from torchshim.jit.sharing import native_module
from torchshim.tensor import Tensor
from torchshim.tracing.random_replay import global_torch_generators


def _variables_of(function: Any) -> list[Any]:
    """What a plain function or method can reach by name."""
    found = [function, getattr(function, "__self__", None)]
    with contextlib.suppress(TypeError, ValueError):  # it is not written in Python
        variables = inspect.getclosurevars(function)
        found += [*variables.nonlocals.values(), *variables.globals.values()]
    return found


def _has_values(tensor: torch.Tensor) -> bool:
    """Whether it is a dense tensor with data. Sharded training may have freed the storage."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_meta:
        return False
    return tensor.numel() == 0 or tensor.untyped_storage().nbytes() > 0


class Parts:
    """The mutable objects of the given models, and of the models that given functions refer to."""

    def __init__(self, functions: Iterable[Any], constants: list[Any]) -> None:
        self._seen: dict[int, object] = {}
        self.tensors: list[torch.Tensor] = []
        self.containers: list[Any] = []
        self.generators: list[torch.Generator] = []
        self.slots: list[tuple[Object, str, Any]] = []
        for function in functions:
            for variable in _variables_of(function):
                if not isinstance(variable, (list, deque, dict, tuple)):
                    self._visit(variable)
        self._visit(constants)

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            if _has_values(value):
                self.tensors.append(value)
        elif isinstance(value, Tensor):
            self._visit(value.torch())
        elif isinstance(value, torch.Generator):
            # A global one is shared with other threads, and `Replay` handles it.
            if value not in global_torch_generators():
                self.generators.append(value)
        elif isinstance(compiled := native_module(value) or value, Object):
            self._visit_compiled(compiled)
        elif isinstance(value, torch.nn.Module):
            self._visit(vars(value))
        elif isinstance(value, (list, deque, dict, tuple)):
            if not isinstance(value, tuple):
                self.containers.append(value)
            for item in list(value.values() if isinstance(value, dict) else value):
                self._visit(item)

    def _visit_compiled(self, owner: Object) -> None:
        for slot in owner.type.attributes:
            with contextlib.suppress(TypeError):  # C++ state has no Python form
                value = owner.read(slot.name, as_torch=True)
                if not isinstance(value, Module):
                    self.slots.append((owner, slot.name, value))
                self._visit(value)

    def identities(self) -> set[Hashable]:
        """Keys that two `Parts` share if they share an object. Valid while this object lives."""
        objects = [*self.tensors, *self.containers, *self.generators]
        return {*map(id, objects), *(slot[0] for slot in self.slots)}


def _restore_list(live: list[Any] | deque[Any], saved: list[Any]) -> None:
    if len(live) != len(saved) or any(map(operator.is_not, live, saved)):
        live.clear()
        live.extend(saved)


def _restore_dict(live: dict[Any, Any], saved: dict[Any, Any]) -> None:
    """Writes only the entries that changed, so an interruption never leaves the dict empty."""
    for key in live.keys() - saved.keys():
        del live[key]
    for key, value in saved.items():
        if key not in live or live[key] is not value:
            live[key] = value
    if list(live) != list(saved):
        for key in saved:
            live[key] = live.pop(key)


def _restore_tensor(tensor: torch.Tensor, memory: torch.Tensor, content: torch.Tensor) -> None:
    if tensor.data_ptr() != memory.data_ptr() or tensor.shape != memory.shape:
        tensor.data = memory
    if not torch.equal(memory, content):
        # Used as a decorator, the mode is left inside torch's code. Ctrl-C could skip the exit of a
        # `with` block here.
        torch.inference_mode(memory.is_inference())(torch.Tensor.copy_)(memory, content)


class SavedState:
    """A snapshot of some `Parts`, which `restore` writes back."""

    def __init__(self, parts: Parts) -> None:
        self._slots = parts.slots
        self._tensors = [(tensor, tensor.data, tensor.data.clone()) for tensor in parts.tensors]
        self._lists = [
            (each, list(each)) for each in parts.containers if not isinstance(each, dict)
        ]
        self._dicts = [(each, dict(each)) for each in parts.containers if isinstance(each, dict)]
        self._generators = [(each, each.get_state()) for each in parts.generators]

    def restore(self) -> None:
        """Restores the snapshot. If it is interrupted, calling it again finishes the job."""
        for live_list, items in self._lists:
            _restore_list(live_list, items)
        for live_dict, entries in self._dicts:
            _restore_dict(live_dict, entries)
        for owner, name, value in self._slots:
            owner[name] = value
        for saved in self._tensors:
            _restore_tensor(*saved)
        for generator, state in self._generators:
            generator.set_state(state)
