"""Putting back whatever a forward pass changes."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

import torch

from torchshim.jit.module import Module
from torchshim.jit.objects import Object
from torchshim.tensor import Tensor
from torchshim.tracing.mirror import native_module


def _variables_of(function: Any) -> list[Any]:
    """What a plain function or method can reach by name."""
    found = [function, getattr(function, "__self__", None)]
    with contextlib.suppress(TypeError, ValueError):  # it is not written in Python
        variables = inspect.getclosurevars(function)
        found += [*variables.nonlocals.values(), *variables.globals.values()]
    return found


class SavedState:
    """The attributes and tensors of the models that some callables are, or refer to."""

    def __init__(self, *functions: Any) -> None:
        self._seen: dict[int, object] = {}
        self._tensors: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._slots: list[tuple[Object, str, Any]] = []
        for function in functions:
            for variable in _variables_of(function):
                if not isinstance(variable, (list, dict, tuple)):
                    self._save(variable)

    def _save(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            if value.layout == torch.strided and not value.is_meta:
                self._tensors.append((value, value.data, value.data.clone()))
        elif isinstance(value, Tensor):
            self._save(value.torch())
        elif isinstance(compiled := native_module(value) or value, Object):
            self._save_compiled(compiled)
        elif isinstance(value, torch.nn.Module):
            self._save(vars(value))
        elif isinstance(value, (list, dict, tuple)):
            if not isinstance(value, tuple):
                self._containers.append((value, value.copy()))
            for item in value.values() if isinstance(value, dict) else value:
                self._save(item)

    def _save_compiled(self, owner: Object) -> None:
        for slot in owner.type.attributes:
            with contextlib.suppress(TypeError):  # C++ state has no Python form
                value = owner.read(slot.name, as_torch=True)
                if not isinstance(value, Module):
                    self._slots.append((owner, slot.name, value))
                self._save(value)

    def include(self, values: list[Any]) -> None:
        self._save(values)

    def restore(self) -> None:
        for container, content in self._containers:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(content)
        for owner, name, value in self._slots:
            owner[name] = value
        for tensor, memory, content in self._tensors:
            if tensor.data_ptr() != memory.data_ptr() or tensor.shape != memory.shape:
                tensor.data = memory
            if not torch.equal(memory, content):
                with torch.inference_mode(memory.is_inference()):
                    memory.copy_(content)
