"""A method without branches as one nested expression, which is easy to match."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from torchshim.migrate.decompile.ir import Function, Op, Var
from torchshim.migrate.decompile.ir_edits import users

_CONVERSIONS = ("prim::NumToTensor", "aten::Int")


class Mismatch(Exception):
    """The code is not shown to do what the stock layer does."""


def require(condition: object) -> None:
    if not condition:
        raise Mismatch


@dataclass(frozen=True)
class Argument:
    """The method's argument at this position, not counting `self`."""

    position: int


@dataclass(frozen=True)
class Part:
    """One item of an argument that is a pair."""

    whole: Argument
    index: int


@dataclass(frozen=True)
class Own:
    """The module's attribute with this dotted name."""

    name: str


@dataclass
class Term:
    """Result number `index` of an ATen operator. `name` has no trailing underscore."""

    name: str
    arguments: dict[str, Any]
    in_place: bool = False
    index: int = 0
    defaults: dict[str, Any] | None = None

    @property
    def operands(self) -> list[Any]:
        return list(self.arguments.values())


def operands(value: Any, *names: str) -> list[Any] | None:
    """The operands of a value, if one of these operators gave it."""
    return value.operands if isinstance(value, Term) and value.name in names else None


def _is_size(value: Any) -> bool:
    parts = operands(value, "add", "mul", "div", "floordiv", "floor_divide") or []
    is_whole = all(isinstance(part, int) or _is_size(part) for part in parts[:2])
    is_quotient = operands(value, "div") and value.arguments.get("rounding_mode") is None
    return bool(operands(value, "size") or (parts and is_whole and not is_quotient))


class Expression:
    """A method's `result`, its `terms`, and those that it runs only for their `effects`."""

    def __init__(self, method: Function) -> None:
        self.method = method
        self._receiver, *inputs = method.body.inputs
        self._values: dict[Var, Any] = {var: Argument(at) for at, var in enumerate(inputs)}
        for op in method.body.ops:
            self._values.update(zip(op.outputs, self._results(op), strict=True))
        self.result = self._value(method.body.outputs[0])
        self.terms = [value for value in self._values.values() if isinstance(value, Term)]
        readers = users(method.body)
        # A term stands for a value, so nothing else may see a tensor that is changed.
        require(all(len(readers[var]) <= 1 for op in method.body.ops for var in op.written))
        unread = [op for op in method.body.ops if not any(readers[var] for var in op.outputs)]
        require(all(op.outputs for op in unread))
        self.effects = [self._values[op.outputs[0]] for op in unread]

    def _value(self, var: Var) -> Any:
        if var.root is self._receiver:
            return Own(".".join(var.path))
        if isinstance(var.constant, torch.Tensor):
            # A trace holds the numbers of arithmetic as tensors.
            require(var.constant.dim() == 0)
            return var.constant.item()
        if var.is_constant:
            return var.constant
        require(var in self._values)
        return self._values[var]

    def _results(self, op: Op) -> list[Any]:
        require(not op.blocks)
        inputs = [self._value(var) for var in op.inputs]
        if op.kind == "prim::ListConstruct":
            return [inputs]
        if op.kind == "prim::TupleConstruct" and not op.outputs[0].type.fields:
            return [tuple(inputs)]
        if op.kind in _CONVERSIONS and _is_size(inputs[0]):
            return inputs
        if op.kind == "prim::TupleUnpack" and isinstance(inputs[0], Argument):
            require(len(op.outputs) == 2)
            return [Part(inputs[0], 0), Part(inputs[0], 1)]
        if op.kind == "prim::ListUnpack":
            return [Term("item", {"list": inputs[0]}, index=i) for i in range(len(op.outputs))]
        if op.operator is None:
            raise Mismatch
        name = op.kind.removeprefix("aten::")
        # A result that is written to `out` would change a tensor unseen.
        require(op.written == op.inputs[: name.endswith("_")])
        arguments = dict(zip(op.arguments, inputs, strict=False))
        return [
            Term(name.removesuffix("_"), arguments, name.endswith("_"), index, op.operator.defaults)
            for index in range(len(op.outputs))
        ]


def is_literal(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(is_literal, value))
    return value is None or isinstance(value, (int, float, str))
