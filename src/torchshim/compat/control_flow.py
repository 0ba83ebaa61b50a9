"""Finds the branches and loops that torch's compiler would have kept, and that a trace fixes."""

from __future__ import annotations

import dis
import functools
import inspect
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torchshim._torch import is_nn_module
from torchshim.jit.objects import Method

_scripted: weakref.WeakSet[Any] = weakref.WeakSet()
"""The functions that `script` or `script_method` left to run as Python."""


def _code_of(function: Any) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None)


@functools.lru_cache(maxsize=1024)
def _branches(code: CodeType | None) -> bool:
    jumps = {*dis.hasjrel, *dis.hasjabs}
    return code is None or any(each.opcode in jumps for each in dis.get_instructions(code))


def _own_forwards(model: Any) -> Iterator[Any]:
    """Those of torch's layers branch only on their settings."""
    forwards = (getattr(type(layer), "forward", None) for layer in model.modules())
    written = filter(inspect.isfunction, forwards)  # a ScriptModule's is compiled
    return (each for each in written if not str(each.__module__).startswith("torch.nn."))


def may_branch(model: Any) -> bool:
    return any(_branches(_code_of(forward)) for forward in _own_forwards(model))


def note_scripted(obj: Any) -> None:
    functions = _own_forwards(obj) if is_nn_module(obj) else [obj]
    _scripted.update(filter(inspect.isfunction, functions))


def scripted_with_branches(method: Method) -> list[Any]:
    """Those scripted functions with a branch or loop that recorded an operator of a trace."""
    codes = ((function, _code_of(function)) for function in list(_scripted))
    suspects = [(function, code) for function, code in codes if code and _branches(code)]
    if not suspects:
        return []
    places = {place[:2] for node in method.inlined_graph.all_nodes if (place := node.location)}
    return [
        function
        for function, code in suspects
        if any((code.co_filename, line) in places for _, _, line in code.co_lines())
    ]
