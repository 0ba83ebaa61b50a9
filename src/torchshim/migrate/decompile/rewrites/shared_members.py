"""Makes each traced module reach its shared layers and weights through its own attributes.

Torch's tracer reads a shared layer or weight from one module that holds it, and passes it to the
others as an argument. For a shared layer, those others keep only a "twin": a copy without code.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from torchshim.migrate.decompile.analyses.call_graph import outermost_traces, private_callees
from torchshim.migrate.decompile.ir import Function, Instance, Member, Op, Program, Type, Var
from torchshim.migrate.decompile.ir_edits import reached, substitute

Path = tuple[str, ...]


def _is_twin(idle: Instance, layer: Instance) -> bool:
    """Whether `idle` has no code, but has the layer's class name, mode and very same tensors."""

    def is_same(ours: Any, theirs: Any) -> bool:
        if isinstance(ours, Instance) and isinstance(theirs, Instance):
            return _is_twin(ours, theirs)
        return ours is theirs

    return (
        idle.cls.qualified_name == layer.cls.qualified_name
        and not idle.cls.methods
        and idle.training == layer.training
        and list(idle.fields) == list(layer.fields)
        and all(map(is_same, idle.fields.values(), layer.fields.values()))
    )


def _members(module: Instance) -> Iterator[tuple[Path, Instance]]:
    """The path of each member below a module, nearest first, with the module that holds it."""
    pending: list[tuple[Path, Instance]] = [((), module)]
    for path, holder in pending:
        yield from (((*path, name), holder) for name in holder.fields)
        pending += [((*path, name), child) for name, child in holder.children.items()]


def _share(holder: Instance, name: str, layer: Instance, type: Type) -> bool:
    """Puts the layer in the place of its twin. Returns whether the member is now the layer."""
    held = holder.fields[name]
    if isinstance(held, Instance) and len(holder.cls.instances) == 1 and _is_twin(held, layer):
        holder.fields[name], holder.cls.members[name] = layer, Member(type, "module")
    return holder.fields[name] is layer


def _own_path(module: Instance, var: Var, value: Any) -> Path | None:
    """The nearest member that holds the value. Among twins, the same name wins."""
    members = sorted(_members(module), key=lambda m: (len(m[0]), m[0][-1:] != var.path[-1:]))
    for path, holder in members:
        is_layer = isinstance(value, Instance) and _share(holder, path[-1], value, var.type)
        if is_layer or holder.fields[path[-1]] is value:
            return path
    return None


def _member_value(var: Var) -> Any:
    """The tensor or module that it is, if it is a member of a module with one instance."""
    (value, *others) = var.known_values() or [None]
    return (
        value if var.path and not others and isinstance(value, (torch.Tensor, Instance)) else None
    )


def _call_own_layers(function: Function, module: Instance) -> None:
    """Where a module holds a layer itself, the trace may still reach it through another member."""
    receiver = function.body.inputs[0]
    calls = [op for op in function.body.ops if op.kind == "prim::CallMethod"]
    names = list(module.children)
    is_chain = module.cls.name == "Sequential" and len(calls) == len(names)
    for position, op in enumerate(calls):
        var = op.inputs[0]
        if isinstance(layer := _member_value(var), Instance) and (is_chain or len(var.path) > 1):
            name = names[position] if is_chain else var.path[-1]
            if name in module.fields and _share(module, name, layer, var.type):
                op.inputs[0] = reached(receiver, (name,), var.type)


def _localise(function: Function, private: dict[Op, Function]) -> None:
    if function.owner is not None and len(function.owner.instances) == 1:
        _call_own_layers(function, function.owner.instances[0])
    for op in function.body.ops:
        if (callee := private.get(op)) is None:
            continue
        body, module, own = callee.body, _member_value(op.inputs[0]), {}
        for argument, parameter in zip(op.inputs[1:], body.inputs[1:], strict=True):
            value = _member_value(argument)
            if module and value is not None and (path := _own_path(module, argument, value)):
                own[parameter] = reached(body.inputs[0], path, parameter.type)
        op.inputs = [var for var, p in zip(op.inputs, body.inputs, strict=True) if p not in own]
        body.inputs = [parameter for parameter in body.inputs if parameter not in own]
        substitute(body, own)
        _localise(callee, private)


def restore_shared_members(program: Program) -> None:
    private = private_callees(program)
    for function in outermost_traces(program, private):
        _localise(function, private)
    held = {module.cls for _, module in program.root.named_modules()}
    program.classes = [c for c in program.classes if c in held or c.methods or not c.is_module]
