"""Describes an `nn.Module` tree to the shim, which builds a TorchScript module of that shape."""

from __future__ import annotations

import keyword
import re
from collections.abc import Callable
from typing import Any

from torchshim._common.argument_checks import MAX_NESTING, is_from
from torchshim._common.torch_internals import is_script_object
from torchshim.jit.module import TRANSIENT_BUFFERS, Module
from torchshim.jit.sharing import native_module, shared_object

AttributesOf = Callable[[Any], dict[str, Any]]
"""Given a layer, returns the plain attributes to copy into its TorchScript module."""


def identifier(name: str) -> str:
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"_{name}"


def _class_name(cls: type) -> str:
    """The TorchScript name for a layer's class.

    A bare name such as `Linear` must mean the class in `torch.nn`. So any other class with such a
    name is qualified with its Python module.
    """
    from torch import nn

    is_namesake = vars(nn).get(cls.__name__, cls) is not cls
    parts = [*(cls.__module__.split(".") if is_namesake else ()), cls.__name__]
    return ".".join(["__torch__", *map(identifier, parts)])


def _present(slots: dict[str, Any]) -> dict[str, Any]:
    for name, value in slots.items():
        if is_from("torch.nn.parameter", "UninitializedTensorMixin", value):
            raise ValueError(
                f"{name!r} of a lazy module has no shape yet: call the model once first"
            )
    return {name: value for name, value in slots.items() if value is not None}


class Mirror:
    """Lists each layer of a model once, children first. TorchScript layers are left out."""

    def __init__(self, model: Any, attributes_of: AttributesOf = lambda _: {}) -> None:
        self._attributes_of = attributes_of
        self.layers: list[Any] = []
        self.positions: dict[int, int] = {}
        """Where each layer is in `layers`, by its `id`."""
        self.entries: list[tuple[Any, ...]] = []
        """What `ModuleBuilder` takes for each layer."""
        self.specialized: set[int] = set()
        """The positions of the layers whose traced method cannot stand for every call.

        Such a layer was called with a plain argument, or the trace repeats an assignment.
        """
        if model is None:
            self.entries.append(("__torch__.Traced", False, {}, {}, {}, {}))
        else:
            self._visit(model, 0)

    def _visit(self, layer: Any, depth: int) -> int | Module:
        if (native := native_module(layer)) is not None:
            return native
        if depth > MAX_NESTING:
            raise ValueError(f"the model is nested over {MAX_NESTING} deep, or contains itself")
        if id(layer) not in self.positions:
            children = {n: self._visit(c, depth + 1) for n, c in _present(layer._modules).items()}
            self.positions[id(layer)] = len(self.layers)
            self.layers.append(layer)
            self.entries.append((*self._own_slots(layer), children))
        return self.positions[id(layer)]

    def _own_slots(self, layer: Any) -> tuple[Any, ...]:
        buffers = _present(layer._buffers)
        transient = [name for name in buffers if name in layer._non_persistent_buffers_set]
        attributes = {name: buffers.pop(name) for name in transient}
        attributes |= self._attributes_of(layer)
        if transient:
            attributes[TRANSIENT_BUFFERS] = transient
        for name, value in vars(layer).items():
            if is_script_object(value):  # such as a quantized layer's packed weights
                attributes[name] = shared_object(value)
        name, parameters = _class_name(type(layer)), _present(layer._parameters)
        return name, bool(layer.training), parameters, buffers, attributes
