"""Finds out whether a spelling reaches an operator with the right arguments, without running it.

A spelling is evaluated on stand-ins and stopped at the dispatcher. In inference mode an operator
arrives there whole, even one that is composed of others.
"""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch

from torchshim._common.dispatcher import intercepting
from torchshim.migrate.decompile.ir import NOT_CONSTANT, Op, Type, Var

# Never a real device, whose mention could initialise it.
_DEVICE = torch.device("meta")
# Large enough to pass the checks of shapes in torch.nn.functional. It takes no memory.
_SHAPE = (1 << 24, 4, 4, 4, 4)
_FIXED_SAMPLES: dict[str, list[Any]] = {
    "None": [None],
    "Bool": [False, True],
    "DeviceObj": [_DEVICE],
    "ScalarType": [torch.float64],
    "Layout": [torch.sparse_coo],
    "MemoryFormat": [torch.channels_last],
}
# libtorch defines each of these as a call of the other.
_SYNONYMS = {
    "aten::__and__": "aten::bitwise_and",
    "aten::__or__": "aten::bitwise_or",
    "aten::__xor__": "aten::bitwise_xor",
    "aten::__iand__": "aten::bitwise_and_",
    "aten::__ior__": "aten::bitwise_or_",
    "aten::__ixor__": "aten::bitwise_xor_",
}
# All overloads of each of these behave alike when given the same named arguments.
_ONE_MEANING = {
    f"aten::{name}"
    for name in ("std", "var", "std_mean", "var_mean", "arange", "all", "any", "linalg_pinv")
}
# These only choose among kernels, and Python passes what the process has chosen.
BACKEND_FLAGS = frozenset({"cudnn_enable", "cudnn_enabled", "implicit"})


class _Arrival(NamedTuple):
    """A call as the dispatcher sees it, without the arguments that are at their defaults."""

    name: str
    overload: str
    arguments: dict[str, Any]


class _Arrived(BaseException):
    """Not an Exception, which torch's Python code may catch."""


def _is_literal(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_literal, value))
    named = (torch.dtype, torch.layout, torch.memory_format)
    return value is None or isinstance(value, (int, float, complex, str, *named))


def literal_of(var: Var) -> Any:
    """Its constant if a probe can pass that as it is, or else NOT_CONSTANT."""
    return var.constant if _is_literal(var.constant) else NOT_CONSTANT


def _samples(type: Type, position: int) -> list[Any]:
    """Sample values for an argument, the most usual first. Empty if the type has none.

    Tensors, numbers and strings differ by position, so that swapped arguments are noticed.
    """
    whole, fraction = position + 2, 1 / (position + 3)
    if type.kind == "Tensor":
        return [torch.empty((), dtype=torch.int64, device="cpu").expand(_SHAPE)]
    if type.kind == "Optional":
        inner = _samples(type.items[0], position)
        return [*inner, None] if inner else []
    if type.kind == "List":
        firsts, seconds = (_samples(type.items[0], position + shift) for shift in (0, 50))
        return [[firsts[0], second] for second in seconds]
    if type.kind == "Generator":
        return [torch.Generator()]
    numbered: dict[str, list[Any]] = {
        "Int": [whole, -1],
        "Float": [fraction],
        "Complex": [complex(fraction, 1)],
        "Number": [fraction, whole],
        "String": [f"text{position}"],
    }
    return numbered.get(type.kind) or _FIXED_SAMPLES.get(type.kind, [])


def _stand_ins(var: Var, position: int) -> list[Any]:
    return [var.constant] if _is_literal(var.constant) else _samples(var.type, position)


def _rounds(choices: list[list[Any]]) -> Iterator[list[Any]]:
    """The first choice for every argument, and then each other choice on its own."""
    usual = [each[0] for each in choices]
    yield usual
    for position, each in enumerate(choices):
        for other in each[1:]:
            yield [*usual[:position], other, *usual[position + 1 :]]


def _compiled(spelling: ast.expr | ast.stmt) -> CodeType:
    statement = ast.Expr(spelling) if isinstance(spelling, ast.expr) else spelling
    return compile(ast.fix_missing_locations(ast.Module([statement], [])), "<probe>", "exec")


def _arrival(code: CodeType, values: list[Any], kind: str) -> _Arrival | None:
    """None if the code fails or warns, or reaches no operator."""

    def stop(schema: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if schema.name == "aten::broadcast_tensors" != kind:
            return args[0]  # Python's losses broadcast first, as their operators do anyway.
        names = (argument.name for argument in schema.arguments)
        given = dict(zip(names, args, strict=False)) | kwargs
        raise _Arrived(_Arrival(schema.name, schema.overload_name, given))

    names = {f"_{position}": value for position, value in enumerate(values)}
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            with torch.inference_mode(), intercepting(stop):
                exec(code, {"torch": torch, "F": torch.nn.functional, **names})
        except _Arrived as arrived:
            return None if warned else arrived.args[0]
        except Exception:
            return None
    return None


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        return first is second
    return repr(first) == repr(second)


def _significant(arrival: _Arrival) -> dict[str, Any]:
    """The arguments to compare, without backend flags and defaults that Python spells out."""
    implied = {"pin_memory": False, "device": torch.device("cpu")}
    return {
        name: value
        for name, value in arrival.arguments.items()
        if name not in BACKEND_FLAGS and not (name in implied and _same(value, implied[name]))
    }


def _is_same_operator(found: _Arrival, wanted: _Arrival) -> bool:
    if _SYNONYMS.get(found.name, found.name) != _SYNONYMS.get(wanted.name, wanted.name):
        return False
    # An overload for numbers wraps them and calls the one for tensors, as Python does itself.
    is_wrapped = wanted.overload.startswith("Scalar")
    return found.overload == wanted.overload or is_wrapped or wanted.name in _ONE_MEANING


def _agree(found: _Arrival | None, wanted: _Arrival) -> bool:
    if found is None or not _is_same_operator(found, wanted):
        return False
    given, expected = _significant(found), _significant(wanted)
    return given.keys() == expected.keys() and all(_same(given[n], expected[n]) for n in given)


class Probe:
    """Compares spellings of `op`, in which `_0` stands for its first input, with `exact`."""

    def __init__(self, op: Op, exact: ast.expr) -> None:
        self._kind = op.kind
        choices = [_stand_ins(var, position) for position, var in enumerate(op.inputs)]
        rounds = _rounds(choices) if all(choices) else ()
        code = _compiled(exact)
        self._cases = [(values, _arrival(code, values, op.kind)) for values in rounds]

    def confirms(self, spelling: ast.expr | ast.stmt) -> bool:
        code = _compiled(spelling)
        return bool(self._cases) and all(
            wanted is not None and _agree(_arrival(code, values, self._kind), wanted)
            for values, wanted in self._cases
        )
