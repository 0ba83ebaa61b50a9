"""A trace bakes each module's settings into its code. This makes attributes of those that differ.

Modules that were one class, such as a projection to any width, then have equal code again.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from torchshim.migrate.decompile.analyses.equality import Equality
from torchshim.migrate.decompile.ir import Class, Op, Program, Var
from torchshim.migrate.decompile.ir_edits import identity, reached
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


class _Setting(NamedTuple):
    """A number that an operator reads, in the method that has this receiver."""

    receiver: Var
    op: Op
    position: int
    name: str

    @property
    def var(self) -> Var:
        return self.op.inputs[self.position]

    def read_from(self, attribute: str) -> None:
        self.op.inputs[self.position] = reached(self.receiver, (attribute,), self.var.type)


def _is_quantized(op: Op) -> bool:
    return op.kind.startswith(("quantized::", "aten::quantize_per"))


def _names(op: Op) -> list[str]:
    """An attribute name for each of the operator's leading inputs that may be a setting."""
    if _is_quantized(op):
        names = (name.removeprefix("output_") for name in op.arguments)
        return [name.replace("Y_", "").removesuffix("_i") for name in names]
    count = len(op.inputs) if op.kind == "prim::ListConstruct" else 2
    return [_NAMES[op.kind]] * count if op.kind in _NAMES else []


def _settings(cls: Class) -> list[_Setting]:
    return [
        _Setting(method.body.inputs[0], op, position, name)
        for method in cls.methods.values()
        for op in (method.body.walk() if method.is_traced else ())
        for position, (var, name) in enumerate(zip(op.inputs, _names(op), strict=False))
        if type(var.constant) in (int, float, list)
    ]


def _lift(classes: list[Class]) -> None:
    columns: dict[Hashable, list[tuple[_Setting, ...]]] = {}
    for column in zip(*map(_settings, classes), strict=True):
        values = tuple(identity(setting.var) for setting in column)
        if len(set(values)) > 1:
            columns.setdefault(values, []).append(column)
    for alike in columns.values() if len(columns) <= _MOST_SETTINGS else ():
        name = Names.of_members(classes[0]).new(alike[0][0].name)
        for column in alike:
            for cls, setting in zip(classes, column, strict=True):
                cls.add_attribute(name, setting.var.type, setting.var.constant)
                setting.read_from(name)


def lift_settings(program: Program) -> None:
    classes = [cls for cls in program.classes if cls.is_module and cls.instances]
    reassigned = {op.name for op in program.ops if op.kind == "prim::SetAttr"}
    for cls in classes:
        # A quantized layer still has its scale and zero point as attributes.
        for setting in _settings(cls):
            held = (each.fields.get(setting.name) for each in cls.instances)
            is_held = setting.name not in reassigned and all(map(setting.var.equals, held))
            if is_held and _is_quantized(setting.op):
                setting.read_from(setting.name)
    ignored = {(setting.op, setting.position) for cls in classes for setting in _settings(cls)}
    equality = Equality(program, ignored)
    groups: dict[Hashable, list[Class]] = {}
    for cls in classes:
        groups.setdefault((equality.of_class(cls), len(_settings(cls))), []).append(cls)
    for alike in groups.values():
        _lift(alike)
