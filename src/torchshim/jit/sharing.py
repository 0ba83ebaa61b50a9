"""The libtorch object behind a torch view, or behind an object of torch's own Python JIT."""

from __future__ import annotations

import io
from typing import Any

from torchshim._common.argument_checks import is_from
from torchshim._native.library import lib, take
from torchshim._workarounds import script_modules
from torchshim.jit.module import Module, load
from torchshim.jit.torch_internals import script_object_address, script_object_of

NATIVE_MODULE = "_torchshim_module"
"""Where the `nn.Module` from `to_torch()` keeps its Module."""


def shared_object(script_object: Any) -> Any:
    """A handle to the libtorch object inside a `torch.ScriptObject`, without a copy."""
    return take(lib.ts_object_at(script_object_address(script_object)))


def native_module(model: object) -> Module | None:
    """The Module that `model` is, or that a torch view or a `ScriptModule` stands for."""
    if isinstance(model, Module):
        return model
    if is_from("torch.jit", "ScriptModule", model):
        inner = script_object_of(model)
        return None if inner is None else shared_object(inner)
    return getattr(model, "__dict__", {}).get(NATIVE_MODULE)


def compiled_module(model: Any) -> Module | None:
    """As `native_module`, but also copies a `ScriptFunction` into the `forward` of a module."""
    if is_from("torch.jit", "ScriptFunction", model):
        return load(io.BytesIO(model.save_to_buffer()))
    return native_module(model)


def as_script_module(module: Module) -> Any:
    """Wraps the same libtorch object in a `ScriptModule`, for torch's own Python JIT."""

    def fill(holder: Any, slot: str) -> None:
        shared_object(holder)[slot] = module

    return script_modules.script_module(fill)
