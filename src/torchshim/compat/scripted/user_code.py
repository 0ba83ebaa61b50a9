"""Which functions torch's compiler would have compiled, and what their bytecode shows."""

from __future__ import annotations

import dis
import functools
import inspect
import os
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torchshim._common.stack_frames import library_prefixes

_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
# These jumps are not branches: they are unconditional, or they set up a `with` block.
_NO_CHOICE = ("SETUP_WITH", "JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD")


@functools.cache
def is_user_file(file: str) -> bool:
    """False for torch, NumPy, torchshim and the standard library, whose code needs no hook."""
    if file.startswith(library_prefixes()):
        return False
    # Packages may be installed in a folder of the standard library's.
    return f"-packages{os.sep}" in file or not file.startswith(_STANDARD)


def is_user_function(value: object) -> bool:
    return type(value) is FunctionType and is_user_file(value.__code__.co_filename)


def is_script_class(cls: type) -> bool:
    """Whether TorchScript could have it: a class of the user's without a base."""
    return (
        type(cls) is type
        and cls.__bases__ == (object,)
        and "__new__" not in vars(cls)
        and any(map(is_user_function, vars(cls).values()))
    )


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yields `code`, and that of the functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


@functools.lru_cache(maxsize=1024)
def branches(code: CodeType) -> bool:
    """Whether it has a branch or a loop."""
    for each in codes_in(code):
        previous = ""
        for instruction in dis.get_instructions(each):
            is_choice = instruction.opcode in _JUMPS and not instruction.opname.startswith(
                _NO_CHOICE
            )
            if is_choice and previous != "WITH_EXCEPT_START":
                return True
            previous = previous if instruction.opname == "TO_BOOL" else instruction.opname
    return False


def names_in(code: CodeType) -> set[str]:
    return {name for each in codes_in(code) for name in each.co_names}


def reachable(*roots: object) -> Iterator[FunctionType]:
    """The functions in `roots`, and every function that their code names, even indirectly."""
    pending: list[tuple[Any, frozenset[str]]] = [(root, frozenset()) for root in roots]
    seen = set()
    while pending:
        value, names = pending.pop()
        key = id(value), isinstance(value, ModuleType) and names
        if key in seen:
            continue
        seen.add(key)
        found: list[Any] = []
        if isinstance(value, ModuleType):
            found = [vars(value).get(name) for name in names]
        elif isinstance(value, (staticmethod, classmethod)):
            found = [value.__func__]
        elif isinstance(value, property):
            found = [value.fget, value.fset]
        elif isinstance(value, type):
            found = list(vars(value).values()) if is_script_class(value) else []
        elif inspect.isfunction(value):
            yield value
            found = [getattr(value, "__wrapped__", None)]
            if is_user_file(value.__code__.co_filename):
                names = frozenset(names_in(value.__code__))
                found += [value.__globals__.get(name) for name in names]
                found += _enclosed(value)
        pending += [(each, names) for each in found]


def _enclosed(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # the variable has no value yet
            continue


def user_forward(layer: Any) -> CodeType | None:
    """The code of a layer's `forward`, unless that is compiled or torch's own."""
    forward = getattr(type(layer), "forward", None)
    code = inspect.unwrap(forward).__code__ if inspect.isfunction(forward) else None
    return code if code and is_user_file(code.co_filename) else None


def may_branch(model: Any) -> bool:
    """Whether a user's `forward` has a branch or loop. Torch's layers branch only on settings."""
    return any(map(branches, filter(None, map(user_forward, model.modules()))))
