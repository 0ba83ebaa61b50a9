"""TorchScript holds dtypes, layouts and memory formats as ints. This gives them their names.

An int is such a value if it flows to or from a place that a schema declares as one. Where the code
treats it as a number after all, it is converted on the spot.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

from torchshim.migrate.decompile import scaffolding
from torchshim.migrate.decompile.ir import (
    UNDEFINED,
    Effect,
    Function,
    Op,
    Program,
    Type,
    Var,
    expression,
)
from torchshim.migrate.decompile.passes.simplifying import jumps

_TABLES = {
    "ScalarType": "DTYPES",
    "Layout": "LAYOUTS",
    "MemoryFormat": "MEMORY_FORMATS",
    "QScheme": "QSCHEMES",
}
_PROPERTIES = {"prim::dtype": "ScalarType", "prim::layout": "Layout"}

Slot = tuple[list[Var], int]
"""A place that reads a value: a list of inputs or outputs, and the position in it."""


def _place(var: Var) -> Hashable:
    """Where a value lives. All attributes of one name count as one place."""
    return ("attribute", var.path[-1]) if var.path else var.root or var


def _is_int(var: Var) -> bool:
    parts = var.type.items if var.type.kind == "Optional" else (var.type,)
    return parts[0].kind == "Int"


def _declared_results(op: Op) -> list[str]:
    if op.kind in _PROPERTIES:
        return [_PROPERTIES[op.kind]]
    return [text.removesuffix("?") for text in op.operator.schema.returns] if op.operator else []


class _Flows:
    """Joins the places that a value passes through. A kind's name is a place too."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.parents: dict[Hashable, Hashable] = {}
        self.targets: dict[tuple[int, int], Hashable] = {}
        self.passed_on: set[Var] = set()
        for function in program.functions:
            if function.owner is not program.root.cls:
                self.passed_on.update(function.body.inputs)
                self.flow((function.body.outputs, 0), function)
            for op in function.body.walk():
                for slot, target in self.edges(op):
                    self.flow(slot, target)

    def find(self, place: Hashable) -> Hashable:
        while (parent := self.parents.get(place, place)) != place:
            self.parents[place] = place = self.parents.get(parent, parent)
        return place

    def join(self, first: Hashable, second: Hashable) -> None:
        first, second = self.find(first), self.find(second)
        if first != second and not (first in _TABLES and second in _TABLES):
            self.parents.update({second: first} if first in _TABLES else {first: second})

    def kind(self, place: Hashable) -> str | None:
        found = self.find(place)
        return found if isinstance(found, str) else None

    def flow(self, slot: Slot, target: Hashable) -> None:
        variables, index = slot
        self.targets[id(variables), index] = target
        if _is_int(variables[index]) and not variables[index].is_constant:
            self.join(_place(variables[index]), target)

    def gives(self, var: Var, source: Hashable) -> None:
        self.passed_on.add(var)
        if _is_int(var):
            self.join(var, source)

    def edges(self, op: Op) -> Iterator[tuple[Slot, Hashable]]:
        inputs = op.inputs
        if op.kind in ("prim::If", "py::loop"):
            for index, result in enumerate(op.outputs, -len(op.outputs)):
                self.passed_on.add(result)
                sources = [block.outputs for block in op.blocks]
                if op.kind == "py::loop":
                    self.gives(op.blocks[0].inputs[index], result)
                    sources = [inputs, *(jump.inputs for jump in jumps(op.blocks[0]))]
                yield from (((each, len(each) + index), result) for each in sources)
        elif op.kind == "prim::GetAttr":
            self.gives(op.outputs[0], ("attribute", op.attributes["name"]))
        elif op.kind == "prim::SetAttr":
            yield (inputs, 1), ("attribute", op.attributes["name"])
        elif (op.kind in ("aten::eq", "aten::ne") and all(map(_is_int, inputs))) or (
            op.kind == "aten::__contains__" and inputs[0].is_constant and _is_int(inputs[1])
        ):
            yield from (((inputs, index), op) for index in (0, 1))
        elif op.kind in ("aten::__is__", "aten::__isnot__"):
            yield (inputs, 0), _place(inputs[0])
        for callee in self.program.callees(op):
            if callee.owner is not self.program.root.cls and len(callee.body.inputs) == len(inputs):
                self.gives(op.outputs[0], callee)
                yield from (((inputs, i), var) for i, var in enumerate(callee.body.inputs))
        for index, argument in enumerate(op.operator.schema.arguments if op.operator else ()):
            if (kind := argument.type.removesuffix("?")) in _TABLES:
                yield (inputs, index), kind
        yield from (((inputs, index), "ScalarType") for index in op.attributes.get("dtypes", ()))
        for result, kind in zip(op.outputs, _declared_results(op), strict=False):
            if kind in _TABLES:
                self.gives(result, kind)


def _named(value: Any, kind: str) -> Any:
    if isinstance(value, list):
        return [_named(item, kind) for item in value]
    return scaffolding.from_code(value, getattr(scaffolding, _TABLES[kind]))


def _retyped(type: Type, kind: str) -> Type:
    if type.items:
        return type._replace(items=tuple(_retyped(item, kind) for item in type.items))
    return Type(kind) if type.kind == "Int" else type


def _conversion(function: str, kind: str, value: Var, result: Var) -> Op:
    return expression(f"{function}(_0, {_TABLES[kind]})", [value], result, effect=Effect.NONE)


def _convert(function: Function, flows: _Flows) -> None:
    body = function.body

    def convert_reads(variables: list[Var]) -> list[Op]:
        conversions = []
        for index, var in enumerate(variables):
            target = flows.targets.get((id(variables), index))
            wanted = None if target is None else flows.kind(target)
            if var.is_constant:
                if wanted and var.constant is not UNDEFINED:
                    value = _named(var.constant, wanted)
                    variables[index] = Var(_retyped(var.type, wanted), constant=value)
            elif _is_int(var) and (kind := flows.kind(_place(var))):
                if kind != wanted:
                    variables[index] = Var(var.type)
                    conversions.append(_conversion("to_code", kind, var, variables[index]))
                retype.append((var, kind))
        return conversions

    def convert_writes(variables: list[Var]) -> list[Op]:
        conversions = []
        for index, var in enumerate(variables):
            if _is_int(var) and (kind := flows.kind(var)):
                retype.append((var, kind))
                if var not in flows.passed_on:
                    variables[index] = Var(var.type, var.hint, var.op)
                    conversions.append(_conversion("from_code", kind, variables[index], var))
                elif var.hint in function.defaults and variables is body.inputs:
                    function.defaults[var.hint] = _named(function.defaults[var.hint], kind)
        return conversions

    retype: list[tuple[Var, str]] = []
    for block in list(body.nested()):
        ops = convert_writes(block.inputs)
        for op in block.ops:
            ops += [*convert_reads(op.inputs), op, *convert_writes(op.outputs)]
        block.ops = ops + convert_reads(block.outputs)
    for var, kind in retype:
        var.type = _retyped(var.type, kind)
    function.result = body.outputs[0].type if flows.kind(function) else function.result


def name_enumerations(program: Program) -> None:
    flows = _Flows(program)
    for function in program.functions:
        _convert(function, flows)
    for cls in program.classes:
        for name, member in cls.members.items():
            if (kind := flows.kind(("attribute", name))) and _is_int(Var(member.type)):
                for instance in cls.instances:
                    instance.fields[name] = _named(instance.fields[name], kind)
