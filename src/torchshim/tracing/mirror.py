"""Describes an `nn.Module` tree to the shim, which builds a TorchScript module of that shape."""

from __future__ import annotations

import keyword
import re
from typing import Any

from torchshim._checks import MAX_NESTING, is_from
from torchshim.jit.module import TRANSIENT_BUFFERS, Module

HeldBuffer = tuple[Any, str, Any]
"""An `nn.Module`, the name of one of its buffers, and the tensor that this was."""

NATIVE_MODULE = "_torchshim_module"
"""Where the `nn.Module` from `to_torch()` keeps its Module."""


def native_module(model: object) -> Module | None:
    """The Module that `model` is, or is the torch view of."""
    return model if isinstance(model, Module) else getattr(model, "__dict__", {}).get(NATIVE_MODULE)


def _class_name(name: str) -> str:
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    return (
        f"__torch__.{name if name.isidentifier() and not keyword.iskeyword(name) else '_' + name}"
    )


def _present(slots: dict[str, Any]) -> dict[str, Any]:
    for name, value in slots.items():
        if is_from("torch.nn.parameter", "UninitializedTensorMixin", value):
            raise ValueError(
                f"{name!r} of a lazy module has no shape yet: call the model once first"
            )
    return {name: value for name, value in slots.items() if value is not None}


def mirror(model: Any) -> tuple[list[tuple[Any, ...]], list[HeldBuffer]]:
    """The entries that `ModuleBuilder` takes, children first, and the buffers among them."""
    if model is None:
        return [(_class_name("Traced"), False, {}, {}, {}, {})], []
    held: list[HeldBuffer] = []
    entries: list[tuple[Any, ...]] = []
    positions: dict[int, int] = {}

    def visit(module: Any, depth: int) -> int | Module:
        if (native := native_module(module)) is not None:
            return native
        if depth > MAX_NESTING:
            raise ValueError(f"the model is nested over {MAX_NESTING} deep, or contains itself")
        if id(module) not in positions:
            children = {
                n: visit(child, depth + 1) for n, child in _present(module._modules).items()
            }
            buffers = _present(module._buffers)
            held.extend((module, name, tensor) for name, tensor in buffers.items())
            transient = [name for name in buffers if name in module._non_persistent_buffers_set]
            attributes = {name: buffers.pop(name) for name in transient}
            if transient:
                attributes[TRANSIENT_BUFFERS] = transient
            positions[id(module)] = len(entries)
            name, parameters = _class_name(type(module).__name__), _present(module._parameters)
            entries.append((name, bool(module.training), parameters, buffers, attributes, children))
        return positions[id(module)]

    visit(model, 0)
    return entries, held
