"""TorchScript holds dtypes, layouts and memory formats as ints. This gives them their names.

An int is such a value if it flows to or from a place that a schema declares as one. Where the code
also uses it as a number, a conversion is inserted.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

from torchshim.migrate.decompile import scaffolding
from torchshim.migrate.decompile.analyses.flows import Attribute, Groups, Read, flows
from torchshim.migrate.decompile.ir import UNDEFINED, Call, Function, Op, Program, Type, Var

_TABLES = {
    "ScalarType": "DTYPES",
    "Layout": "LAYOUTS",
    "MemoryFormat": "MEMORY_FORMATS",
    "QScheme": "QSCHEMES",
}
_PROPERTIES = {"prim::dtype": "ScalarType", "prim::layout": "Layout"}


def _place(var: Var) -> Hashable:
    """Where a value lives. All attributes of one name count as one place."""
    return Attribute(var.path[-1]) if var.path else var.root or var


def _is_int(var: Var) -> bool:
    parts = var.type.items if var.type.kind == "Optional" else (var.type,)
    return parts[0].kind == "Int"


def _declared_results(op: Op) -> list[str]:
    if op.kind in _PROPERTIES:
        return [_PROPERTIES[op.kind]]
    return [text.removesuffix("?") for text in op.operator.schema.returns] if op.operator else []


class _Places:
    """Joins the places that a value passes through. A kind, such as "Layout", is a place too."""

    def __init__(self, program: Program) -> None:
        self.groups = Groups()
        self.targets: dict[tuple[int, int], Hashable] = {}
        self.passed_on: set[Hashable] = set()
        # The top module's methods take and give plain ints, as its users expect.
        methods = program.root.cls.methods.values()
        boundary = {*methods, *(var for method in methods for var in method.body.inputs)}
        for function in program.functions:
            self.passed_on.update(() if function in boundary else function.body.inputs)
            for source, target in flows(program, function):
                if target not in boundary and (isinstance(source, Read) or source not in boundary):
                    self.connect(source, target)
            for op in function.body.walk():
                for pair in _declared(op):
                    self.connect(*pair)

    def kind(self, place: Hashable) -> str | None:
        found = self.groups.find(place)
        return found if isinstance(found, str) else None

    def connect(self, source: Read | Hashable, target: Hashable) -> None:
        if not (isinstance(source, Read) and target is _place(source.var)):
            self.passed_on.add(target)
        var = source.var if isinstance(source, Read) else target
        if isinstance(source, Read):
            self.targets[id(source.variables), source.position] = target
            source = _place(source.var)
        if isinstance(var, Var) and _is_int(var) and not var.is_constant:
            if not self.kind(source):
                self.groups.join(target, source)
            elif not self.kind(target):
                self.groups.join(source, target)


def _declared(op: Op) -> Iterator[tuple[Read | Hashable, Hashable]]:
    """As `flows`, for comparisons and for the places whose kind a schema declares."""
    inputs = op.inputs
    if (op.kind in ("aten::eq", "aten::ne") and all(map(_is_int, inputs))) or (
        op.kind == "aten::__contains__" and inputs[0].is_constant and _is_int(inputs[1])
    ):
        yield from ((Read(inputs, index), op) for index in (0, 1))
    elif op.kind in ("aten::__is__", "aten::__isnot__"):
        yield Read(inputs, 0), _place(inputs[0])
    for index, argument in enumerate(op.operator.schema.arguments if op.operator else ()):
        if (kind := argument.type.removesuffix("?")) in _TABLES:
            yield Read(inputs, index), kind
    if isinstance(op, Call) and "dtype" in op.parameters:
        yield Read(inputs, op.parameters.index("dtype")), "ScalarType"
    for result, kind in zip(op.outputs, _declared_results(op), strict=False):
        if kind in _TABLES:
            yield kind, result


def _named(value: Any, kind: str) -> Any:
    if isinstance(value, list):
        return [_named(item, kind) for item in value]
    return scaffolding.from_code(value, getattr(scaffolding, _TABLES[kind]))


def _retyped(type: Type, kind: str) -> Type:
    if type.items:
        return type._replace(items=tuple(_retyped(item, kind) for item in type.items))
    return Type(kind) if type.kind == "Int" else type


def _conversion(function: str, kind: str, value: Var, result: Var) -> Op:
    return Op(f"py::{function}", [value], [result], name=_TABLES[kind])


def _convert(function: Function, places: _Places) -> None:
    body = function.body

    def convert_reads(variables: list[Var]) -> list[Op]:
        conversions = []
        for index, var in enumerate(variables):
            target = places.targets.get((id(variables), index))
            wanted = None if target is None else places.kind(target)
            if var.is_constant:
                if wanted and var.constant is not UNDEFINED:
                    value = _named(var.constant, wanted)
                    variables[index] = Var(_retyped(var.type, wanted), constant=value)
            elif _is_int(var) and (kind := places.kind(_place(var))):
                if kind != wanted:
                    variables[index] = Var(var.type)
                    conversions.append(_conversion("to_code", kind, var, variables[index]))
                retype.append((var, kind))
        return conversions

    def convert_writes(variables: list[Var]) -> list[Op]:
        conversions = []
        for index, var in enumerate(variables):
            if _is_int(var) and (kind := places.kind(var)):
                retype.append((var, kind))
                if var not in places.passed_on:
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
    function.result = body.outputs[0].type if places.kind(function) else function.result


def name_enumerations(program: Program) -> None:
    places = _Places(program)
    for function in program.functions:
        _convert(function, places)
    for cls in program.classes:
        for name, member in cls.members.items():
            if (kind := places.kind(Attribute(name))) and _is_int(Var(member.type)):
                for instance in cls.instances:
                    instance.fields[name] = _named(instance.fields[name], kind)
