"""What the rest of a program does with its modules, which a stock layer must allow too."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor, nn

from torchshim.migrate.decompile.ir import Class, Function, Instance, Program, Var

_MISSING = object()


class Use(NamedTuple):
    """`action` is "read", "set", "call" or, for a call through an interface, "dispatch"."""

    cls: Class
    action: str
    name: str


def _reads(var: Var) -> Iterator[Use]:
    cls = var.root.type.cls if var.root else None
    for name in var.path:
        if cls is None:
            return
        yield Use(cls, "read", name)
        cls = cls.members[name].type.cls if name in cls.members else None


def uses_in(program: Program, functions: Iterable[Function]) -> Iterator[Use]:
    actions = {"prim::GetAttr": "read", "prim::SetAttr": "set"}
    for function in functions:
        for block in function.body.nested():
            for var in (*block.outputs, *(var for op in block.ops for var in op.inputs)):
                yield from _reads(var)
            for op in block.ops:
                if op.kind in actions and (cls := op.inputs[0].type.cls):
                    yield Use(cls, actions[op.kind], op.name)
                elif op.kind == "prim::CallMethod":
                    action = "call" if op.inputs[0].type.cls else "dispatch"
                    callees = program.callees(op)
                    yield from (Use(f.owner, action, f.name) for f in callees if f.owner)


def has_attribute(stock: nn.Module, instance: Instance, name: str) -> bool:
    """Whether reading it from the stock layer gives what the archive's module holds."""
    value, stock_value = instance.fields.get(name), getattr(stock, name, _MISSING)
    if name == "training":
        return True
    if isinstance(value, (Tensor, Instance)):
        return instance.cls.members[name].role != "attribute"
    is_fixed = not isinstance(value, (list, dict))
    return is_fixed and type(value) is type(stock_value) and value == stock_value
