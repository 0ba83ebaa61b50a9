"""A trace bakes each module's settings into its code. This makes attributes of those that differ.

Modules that were one class, such as a projection to any width, then have equal code again.
"""

from __future__ import annotations

from collections.abc import Hashable

from torchshim.migrate.decompile.analyses.equality import Equality
from torchshim.migrate.decompile.editing import identity, reached
from torchshim.migrate.decompile.ir import Class, Op, Program, Var
from torchshim.migrate.decompile.names import Names

_MOST_SETTINGS = 6
_NAMES = {
    "prim::ListConstruct": "size",
    "aten::view": "shape",
    "aten::reshape": "shape",
    "aten::split": "split_size",
    "aten::floordiv": "divisor",
    "aten::div": "divisor",
    "aten::mul": "scale",
    "aten::add": "offset",
}


def _places(cls: Class) -> list[tuple[Var, Op, int]]:
    """Each method's receiver, with an operator and the position of a number that it reads."""
    return [
        (method.body.inputs[0], op, index)
        for method in cls.methods.values()
        for op in method.body.walk()
        for index, var in enumerate(
            op.inputs if op.kind == "prim::ListConstruct" else op.inputs[:2]
        )
        if op.kind in _NAMES and type(var.constant) in (int, float, list)
    ]


def _lift(classes: list[Class]) -> None:
    columns: dict[Hashable, list[tuple[tuple[Var, Op, int], ...]]] = {}
    for column in zip(*map(_places, classes), strict=True):
        values = tuple(identity(op.inputs[index]) for _, op, index in column)
        if len(set(values)) > 1:
            columns.setdefault(values, []).append(column)
    for alike in columns.values() if len(columns) <= _MOST_SETTINGS else ():
        name = Names.of_members(classes[0]).new(_NAMES[alike[0][0][1].kind])
        for column in alike:
            for cls, (receiver, op, index) in zip(classes, column, strict=True):
                setting = op.inputs[index]
                cls.add_attribute(name, setting.type, setting.constant)
                op.inputs[index] = reached(receiver, (name,), setting.type)


def lift_settings(program: Program) -> None:
    traced = [
        cls
        for cls in program.classes
        if cls.is_module and cls.methods and all(each.is_traced for each in cls.methods.values())
    ]
    ignored = {(op, index) for cls in traced for _, op, index in _places(cls)}
    equality = Equality(program, ignored)
    groups: dict[int, list[Class]] = {}
    for cls in traced:
        groups.setdefault(equality.of_class(cls), []).append(cls)
    for classes in groups.values():
        _lift(classes)
