"""Makes attributes of the tensors and objects that are constants in a module's code."""

from __future__ import annotations

from typing import Any

import torch

from torchshim.migrate.decompile.analyses.effects import tags_of
from torchshim.migrate.decompile.ir import Class, Instance, Op, Program, Var, leaves
from torchshim.migrate.decompile.ir_edits import identity, reached
from torchshim.migrate.decompile.names import Names


def _is_number(var: Var, op: Op | None) -> bool:
    """Whether it is a Python number that a trace wrapped. Such a tensor works on any device."""
    tensor = var.constant
    if not isinstance(tensor, torch.Tensor) or tensor.dim() or op is None or var in op.written:
        return False
    is_wrapped = tensor.dtype in (torch.float64, torch.int64, torch.bool, torch.complex128)
    return is_wrapped and (torch.Tag.pointwise in tags_of(op) or op.kind.endswith("_"))


def _name(var: Var, op: Op | None) -> str:
    roles = [name for name, each in op.arguments.items() if each is var] if op else []
    if op is None or not roles or roles[0] in ("self", "other", "input"):
        return "constant"
    return f"{op.kind.partition('::')[2].strip('_')}_{roles[0]}"


def _hoist(program: Program, cls: Class) -> None:
    names: dict[Any, str] = {}
    scope = Names.of_members(cls)

    def attribute_for(var: Var, op: Op | None, receiver: Var) -> Var:
        held = any(isinstance(leaf, (torch.Tensor, Instance)) for leaf in leaves(var.constant))
        if not held or _is_number(var, op):
            return var
        if (key := identity(var)) not in names:
            names[key] = scope.new(_name(var, op))
            cls.add_attribute(names[key], var.type, var.constant)
            if not program.is_frozen or id(var.constant) in program.precise_constants:
                cls.keep_precision(names[key])
        return reached(receiver, (names[key],), var.type)

    for method in cls.methods.values():
        receiver = method.body.inputs[0]
        for op in method.body.walk():
            op.inputs = [attribute_for(var, op, receiver) for var in op.inputs]
        for block in method.body.nested():
            block.outputs = [attribute_for(var, None, receiver) for var in block.outputs]


def hoist_constants(program: Program) -> None:
    for cls in program.classes:
        if cls.is_module:
            _hoist(program, cls)
