"""Rules out scripted code that could differ from a stock layer's where no probe looks."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

from torchshim._trees import leaves
from torchshim.migrate.decompile.ir import Class, Function, Op

LARGEST_THRESHOLD = 6
"""Code may compare with numbers up to this. The probes have sizes on both sides of it."""

_STRUCTURE = re.compile(
    "prim::(If|Loop|CallFunction|CallMethod|GetAttr|RaiseException|isinstance|"
    "(List|Tuple|Dict)(Construct|Unpack|Index|Slice))|py::(loop|continue|break)"
)
# Python's syntax gives these, so the stock class's code does not name them.
_SYNTAX = re.compile(
    "is|isnot|getitem|eq|ne|add|sub|rsub|mul|div|reciprocal|neg|pow|slice|select|copy|append|"
    "format|warn"
)
_SYNONYMS = {"dim": {"ndim"}, "size": {"shape"}, "len": {"shape"}}
# What earlier versions of torch ran in the place of a function.
_FORMERLY = {
    "linear": {"addmm", "matmul", "t", "dim"},
    "pad": {
        *(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)),
        *("constant_pad_nd", "dim"),
    },
}
_DTYPE_CODES = (11, 15)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


@functools.cache
def vocabulary(name: str) -> frozenset[str]:
    """Every name in the Python code that a stock class's `forward` may run."""
    cls = getattr(nn, name)
    words: set[str] = set()
    seen, pending = set(), [cls.forward]
    while pending:
        function = pending.pop()
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        if "boolean_dispatch" in function.__qualname__:
            pending += inspect.getclosurevars(function).nonlocals.values()
        elif function.__module__.startswith("torch.nn"):
            for word in _names(function.__code__):
                words.add(word)
                own = getattr(cls, word, None) if not hasattr(nn.Module, word) else None
                pending += [own, function.__globals__.get(word), vars(nn.functional).get(word)]
    former = (old for word in words for old in _FORMERLY.get(word, ()))
    return frozenset(word.strip("_") for word in (*words, *former))


def own_code(cls: Class, entries: list[Function]) -> Iterator[Op]:
    """The operators that these methods may run, without those of the module's children."""
    seen, pending = set(entries), list(entries)
    while pending:
        for op in pending.pop().body.walk():
            yield op
            callee = next(iter(op.callees), None)
            if op.kind == "prim::CallMethod" and op.inputs[0].type.cls is cls:
                callee = cls.methods[op.name]
            if callee is not None and callee not in seen:
                seen.add(callee)
                pending.append(callee)


def _has_threshold(op: Op, words: frozenset[str], known: list[Any]) -> bool:
    """Whether it computes with a number that may single out sizes beyond those of the probes."""
    if "dtype" in words and op.kind in ("aten::eq", "aten::ne"):
        known = [*known, *_DTYPE_CODES]
    numbers = (var.constant for var in op.inputs if isinstance(var.constant, (int, float)))
    return any(abs(number) > LARGEST_THRESHOLD and number not in known for number in numbers)


def _is_expected(op: Op, words: frozenset[str], known: list[Any]) -> bool:
    if _STRUCTURE.fullmatch(op.kind) or op.kind == "py::assert_not_none":
        return True
    namespace, _, name = op.kind.partition("::")
    if not op.kind.startswith("py::") and (
        op.operator is None or namespace not in ("aten", "prim")
    ):
        return False
    types = (part for var in op.inputs + op.outputs for part in var.type.parts())
    if op.inputs and op.outputs and all(part.kind != "Tensor" for part in types):
        return op.kind == "aten::format" or not _has_threshold(op, words, known)
    word = name.strip("_").lower().removesuffix("implicit")
    return bool(_SYNTAX.fullmatch(word) or {word, *_SYNONYMS.get(word, ())} & words)


def unexpected_operators(
    name: str, cls: Class, entries: list[Function], module: nn.Module
) -> list[Op]:
    """Those that the stock class has no use for, such as a branch on a tensor's values."""
    settings = [
        value for value in vars(module).values() if isinstance(value, (int, float, tuple, list))
    ]
    known = [value for _, value in leaves(settings) if isinstance(value, (int, float))]
    known += [module.num_layers * 2] if isinstance(module, nn.RNNBase) else []
    words = vocabulary(name)
    if callable(activation := vars(module).get("activation")):
        words |= {activation.__name__}
    return [op for op in own_code(cls, entries) if not _is_expected(op, words, known)]
