"""Finds the modules that are a Sequential, a ModuleList or a ModuleDict."""

from __future__ import annotations

from torchshim.migrate.decompile.ir import TENSOR, Class, Function, Program, Var
from torchshim.migrate.decompile.ir_edits import identity

_CONTAINERS = ("Sequential", "ModuleList", "ModuleDict")


def _passes_through(cls: Class, name: str) -> bool:
    layers = (instance.fields[name].layer for instance in cls.instances)
    return all(layer is not None and layer.name == "Identity" for layer in layers)


def _is_chain(cls: Class, forward: Function) -> bool:
    """Whether `forward` feeds one value through each child in turn."""
    if len(forward.body.inputs) != 2 or forward.defaults:
        return False
    receiver, value = forward.body.inputs
    if value.type != TENSOR:  # torch compiles the `forward` of Sequential for a tensor
        return False
    calls = list(reversed(forward.body.ops))
    for name in cls.child_names:
        expected = [identity(Var(value.type, root=receiver, path=(name,))), identity(value)]
        call = calls[-1] if calls and calls[-1].kind == "prim::CallMethod" else None
        if call and call.name == "forward" and [*map(identity, call.inputs)] == expected:
            value = calls.pop().outputs[0]
        elif not _passes_through(cls, name):
            return False
    return not calls and identity(forward.body.outputs[0]) == identity(value)


def _choose_base(cls: Class, is_root: bool) -> None:
    names, forward = cls.child_names, cls.methods.get("forward")
    length = cls.methods.get("__len__")
    has_length = length is not None and length.body.outputs[0].equals(len(names))
    if cls.name not in _CONTAINERS and not (names and (has_length or cls.is_numbered)):
        return
    if length is not None and not has_length:
        return
    cls.methods.pop("__len__", None)
    if cls.name == "ModuleDict" or "__contains__" in cls.methods:
        contains = cls.methods.get("__contains__")
        cls.base = "ModuleDict"
        if contains and [op.inputs[0].constant for op in contains.body.ops] == [names]:
            del cls.methods["__contains__"]
    elif forward is not None and _is_chain(cls, forward):
        cls.base = "Sequential"
        if not is_root or forward.body.inputs[1].hint == "input":
            del cls.methods["forward"]
    elif cls.name == "Sequential" or not cls.is_numbered:
        cls.base = "Sequential"
    else:
        cls.base = "ModuleList"


def _is_parameter_list(cls: Class) -> bool:
    members = [(name, member.role) for name, member in cls.members.items() if name != "_size"]
    holds_only_them = members == [(str(index), "parameter") for index in range(len(members))]
    return cls.name == "ParameterList" and holds_only_them and cls.methods.keys() <= {"__len__"}


def recognise_containers(program: Program) -> None:
    for cls in program.classes:
        if cls.is_module and _is_parameter_list(cls):
            cls.base, cls.methods = "ParameterList", {}
            for slots in (cls.members, *(instance.fields for instance in cls.instances)):
                slots.pop("_size", None)
        elif cls.is_module:
            _choose_base(cls, cls is program.root.cls)
        if cls.base == "ModuleDict" or (cls.base != "Module" and cls.is_numbered):
            cls.positions = {name: position for position, name in enumerate(cls.child_names)}
