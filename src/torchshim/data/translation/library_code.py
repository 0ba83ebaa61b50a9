"""Checks that the library code which a translation replaces has not been patched."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import types
from typing import Any

import torch

from torchshim.data.guards import MISSING, Guards
from torchshim.data.refusal import NotNative, line_of, name_of
from torchshim.data.torch_internals import hook_tables


def belongs_to(function: Any, *packages: str) -> bool:
    """Whether a function is the packages' own. Compiled code counts, as patches are in Python."""
    if isinstance(function, types.FunctionType):
        paths = (getattr(sys.modules.get(name), "__path__", ()) for name in packages)
        return function.__code__.co_filename.startswith(tuple(itertools.chain(*paths)))
    is_wrapper = isinstance(function, (functools.partial, types.MethodType))
    return callable(function) and not (is_wrapper or inspect.isfunction(type(function).__call__))


def require_own(function: Any, name: str, *packages: str) -> None:
    if not belongs_to(function, *packages):
        cause = f"{name} has been overridden or replaced"
        raise NotNative(cause, "Use the library's own.", line_of(function))


def require_stock(guards: Guards, owner: object, package: str, *methods: str) -> None:
    """Requires that these methods, and the module functions that they call, are unpatched."""
    cls, packages = guards.attribute(owner, "__class__"), (package, "torch")
    for name in methods:
        if not hasattr(cls, name):
            continue
        method = guards.attribute(cls, name)
        override = guards.same(dict.get, vars(owner), name, MISSING)
        require_own(
            method if override is MISSING else override, f"{cls.__name__}.{name}", *packages
        )
        names = method.__code__.co_names
        modules = [
            each for each in map(method.__globals__.get, names) if type(each) is types.ModuleType
        ]
        for module in modules:
            for called in names:
                if callable(vars(module).get(called)) and module.__name__.startswith(packages):
                    require_own(guards.attribute(module, called), called, *packages)


def require_no_hooks(guards: Guards, module: Any) -> None:
    """Requires that calling the module runs only its `forward`."""
    if guards.attribute(type(module), "__call__") is not torch.nn.Module.__call__:
        raise NotNative(f"{name_of(module)} has a __call__ of its own", "Define only `forward`.")
    if any(guards.same(len, table) for table in hook_tables(module)):
        raise NotNative(f"a hook would run when {name_of(module)} is called", "Remove the hook.")
