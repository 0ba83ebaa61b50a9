"""What the rest of a program does with its modules, which a stock layer must allow too."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchshim.migrate.decompile.analyses.call_graph import call_sites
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


class PassedTensors:
    """A trace reads a tied weight in one module, and passes it to the others as an argument."""

    def __init__(self, program: Program) -> None:
        self._calls = call_sites(program)
        # Anything may be given to the root's methods, and through an interface.
        self._open = set(program.root.cls.methods.values())
        for op in program.ops:
            if op.kind == "prim::CallMethod" and op.inputs[0].type.cls is None:
                self._open.update(program.callees(op))

    def _argument(self, method: Function, index: int) -> Any:
        calls = () if method in self._open else self._calls[method]
        given = (self._value(caller, op.inputs[index]) for caller, op in calls)
        first = next(given, None)
        return first if first is not None and all(value is first for value in given) else None

    def _value(self, method: Function, var: Var) -> Any:
        """The attribute that a variable surely holds, or None."""
        inputs = method.body.inputs
        if var in inputs[1:]:
            return self._argument(method, inputs.index(var))
        if method.owner is None or len(method.owner.instances) != 1 or var.root is not inputs[0]:
            return None
        value: Any = method.owner.instances[0]
        for name in var.path:
            value = value.fields.get(name) if isinstance(value, Instance) else None
        return value

    def of(self, instance: Instance, method: Function) -> dict[int, str]:
        """The names of the module's tensors that a method always gets, by their positions."""
        own = {id(v): name for name, v in instance.fields.items() if isinstance(v, Tensor)}
        given = (self._argument(method, index) for index in range(1, len(method.body.inputs)))
        return {position: own[id(v)] for position, v in enumerate(given) if id(v) in own}
