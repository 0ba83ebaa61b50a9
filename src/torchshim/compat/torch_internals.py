"""The private marks that `torch.jit` and `torch.compile` put on functions and classes."""

from __future__ import annotations

import inspect
from typing import Any


def keep_class_uncompiled(namespace: dict[str, Any]) -> None:
    """Stops the `ScriptModule` subclass with this body from compiling each of its instances."""
    namespace["_disable_script_meta"] = True


def _modifier(function: object) -> str:
    """The first word of the mark that a decorator of `torch.jit` left on a function."""
    mark = getattr(function, "_torchscript_modifier", "") if inspect.isfunction(function) else ""
    return str(mark).partition(" ")[0]


def is_exported(function: object) -> bool:
    """Whether a function was marked with `@torch.jit.export`."""
    return _modifier(function) == "export"


def is_unused(function: object) -> bool:
    """Whether compiled code raises an error in the place of calling it: `@torch.jit.unused`."""
    return _modifier(function) in ("unused", "_drop")


def is_ignored(function: object) -> bool:
    """Whether the compiler leaves it as Python: `@torch.jit.ignore`, or an unused function."""
    return _modifier(function) == "ignore" or is_unused(function)


def set_compiled_form(scripted: Any, function: object | None) -> None:
    """Has `torch.compile` follow `function` in the place of `scripted`, or with None, skip it."""
    scripted._torchdynamo_disable = function is None
    if function is not None:
        scripted._torchdynamo_inline = function
