"""Finds the objects that a dataset, sampler or function holds, such as generators and splits."""

from __future__ import annotations

import collections
import functools
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torchshim._common.argument_checks import is_from

# Limits on the search, since a dataset may refer to millions of records or to the whole program.
_MAX_OBJECTS = 5000
_MAX_ITEMS = 32
_LEAVES = str, bytes, int, float, type(None), type, types.ModuleType


@functools.cache
def is_installed(file: str) -> bool:
    return file.startswith((sysconfig.get_path("stdlib"), "<frozen ")) or "-packages" in file


def _of_function(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:
            continue  # it is not assigned yet
    if not is_installed(code.co_filename):
        # Comprehensions and lambdas have code of their own.
        inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
        names = (name for each in (code, *inner) for name in each.co_names)
        yield from ((name, function.__globals__.get(name)) for name in names)
        yield from ((f"default {i}", each) for i, each in enumerate(function.__defaults__ or ()))


def _of_class(cls: type) -> Iterator[tuple[str, Any]]:
    """The methods and attributes that the user wrote."""
    for base in cls.__mro__[:-1]:
        module = base.__module__
        if not isinstance(module, str):  # In Cython's function type, it is a descriptor.
            continue
        file = getattr(sys.modules.get(module), "__file__", None)
        is_library = module.partition(".")[0] in ("builtins", "torch", "torchshim")
        if not (is_library or (file and is_installed(file))):
            yield from ((name, each) for name, each in vars(base).items() if name != "__init__")


def _of_container(container: Any) -> Iterable[tuple[Any, Any]]:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    if len(container) <= _MAX_ITEMS:
        return [(key, each) for key, each in list(items) if type(key) in (str, int)]
    is_datasets = isinstance(container, list) and is_from(
        "torch.utils.data", "Dataset", container[0]
    )
    return items if is_datasets else ()


def _held_by(value: Any) -> Iterable[tuple[Any, Any]]:
    cls = type(value)
    if issubclass(cls, (list, tuple, dict)):
        return _of_container(value)
    if cls is types.FunctionType:
        return _of_function(value)
    if cls is types.MethodType:
        return ("self", value.__self__), ("function", value.__func__)
    if cls is types.BuiltinFunctionType:
        return (("self", value.__self__),)
    if cls is functools.partial:
        return ("function", value.func), ("args", value.args), ("keywords", value.keywords)
    if not cls.__dictoffset__ or is_from("torch.utils.data", "DataLoader", value):
        return ()
    return [*object.__getattribute__(value, "__dict__").items(), *_of_class(cls)]


def reachable(roots: Mapping[str, Any], skipped: Iterable[Any] = ()) -> dict[str, Any]:
    """The objects reachable from the roots, nearest first, by paths that are stable across runs."""
    found: dict[str, Any] = {}
    seen = set(map(id, skipped))
    waiting = collections.deque(roots.items())
    while waiting and len(found) < _MAX_OBJECTS:
        path, value = waiting.popleft()
        if id(value) not in seen and not issubclass(type(value), _LEAVES):
            seen.add(id(value))
            found.setdefault(path, value)
            waiting.extend((f"{path}.{name}", each) for name, each in _held_by(value))
    return found
