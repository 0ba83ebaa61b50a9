"""Copies and converts values as a call into TorchScript does. Only tensors stay shared."""

from __future__ import annotations

import copy
import functools
import inspect
import re
from collections.abc import Callable, MutableMapping
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.jit import is_scripting  # type: ignore[attr-defined]

from torchshim._common.torch_internals import is_tracing
from torchshim.compat.scripted.user_code import is_script_class, reachable
from torchshim.compat.torch_internals import is_unused
from torchshim.errors import TorchShimError

_DECLARED = re.compile(r"(?:Optional\[)?(?:(float|int)\]?(?: \| None)?$|([Ll]ist)\[)")


def require_same_meaning(function: object, obstacle: str) -> None:
    """Raises if code that cannot be hooked may reach `is_scripting` or an unused function."""
    for reached in reachable(function):
        if reached is is_scripting or is_unused(reached):
            raise TorchShimError(
                f"torchshim's script() cannot give {obstacle} its scripted meaning, which "
                f"depends on {reached.__qualname__}(). Use torch's own compiler, which "
                "torchshim.compat.install() adds while torch has it"
            )


@functools.lru_cache(maxsize=1024)
def require_plain_operators(cls: type) -> None:
    """Checks a class's properties and operators, which Python runs without a call to hook."""
    for name, member in vars(cls).items():
        if isinstance(member, property) or (name.startswith("__") and name != "__init__"):
            function = member.fget if isinstance(member, property) else member
            if name not in ("__call__", "__repr__", "__str__") and not is_unused(function):
                require_same_meaning(member, f"{cls.__qualname__}.{name}")


def copied(value: Any, copies: MutableMapping[int, Any]) -> Any:
    """A deep copy that shares tensors. `copies` maps each copied object's `id` to its copy."""
    if isinstance(value, torch.Tensor) or type(value) in (int, float, bool, str, type(None)):
        return value
    if id(value) in copies:
        return copies[id(value)]
    cls: Any = type(value)
    if cls is torch.jit.Attribute:
        return copied(value.value, copies)
    if cls is torch.Size:
        return list(value)
    if cls is tuple or (isinstance(value, tuple) and hasattr(cls, "_make")):
        return getattr(cls, "_make", tuple)(copied(item, copies) for item in value)
    if cls is MethodType and id(value.__self__) in copies:
        return MethodType(value.__func__, copies[id(value.__self__)])
    if cls is list:
        items = copies[id(value)] = []
        items.extend(copied(item, copies) for item in value)
        return items
    if isinstance(value, dict):
        twin = fields = copies[id(value)] = copy.copy(value)
    elif is_script_class(cls) and hasattr(value, "__dict__") and not hasattr(cls, "__del__"):
        require_plain_operators(cls)
        twin = copies[id(value)] = object.__new__(cls)
        fields, value = vars(twin), vars(value)
    else:
        return copy.copy(value) if cls is set else value
    for key, item in value.items():
        if (item_copy := copied(item, copies)) is not fields.get(key, fields):
            fields[key] = item_copy
    return twin


def _converted(value: Any, declared: str) -> Any:
    if declared == "list":
        return list(value) if isinstance(value, tuple) else value
    # In a trace, a tensor may stand for a size.
    if type(value) is int or (isinstance(value, torch.Tensor) and not is_tracing()):
        return float(value) if declared == "float" else int(value)
    return value


def with_declared_types(function: FunctionType) -> Callable[..., tuple[Any, Any]]:
    """Gives a function that converts a call's arguments, such as an int for a `float`."""
    signature, declared = inspect.signature(function), {}
    for name, parameter in signature.parameters.items():
        hint = parameter.annotation
        text = hint if isinstance(hint, str) else inspect.formatannotation(hint)
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and (match := _DECLARED.match(text)):
            declared[name] = match[1] or "list"

    def convert(args: Any, kwargs: Any) -> tuple[Any, Any]:
        if not declared:
            return args, kwargs
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        for name, kind in declared.items():
            bound.arguments[name] = _converted(bound.arguments[name], kind)
        return bound.args, bound.kwargs

    return convert
