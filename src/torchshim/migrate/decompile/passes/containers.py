"""Finds the modules that are a Sequential, a ModuleList or a ModuleDict."""

from __future__ import annotations

from torchshim.migrate.decompile.editing import identity
from torchshim.migrate.decompile.ir import Class, Function, Program, Var

_CONTAINERS = ("Sequential", "ModuleList", "ModuleDict")

Step = str | tuple[int | str]
"""An attribute's name, or a subscript in a tuple."""


def child_names(cls: Class) -> list[str]:
    role = "parameter" if cls.base == "ParameterList" else "module"
    return [name for name, member in cls.members.items() if member.role == role]


def is_numbered(cls: Class) -> bool:
    names = child_names(cls)
    return names == [str(index) for index in range(len(names))]


def is_plain_container(cls: Class) -> bool:
    """Whether it adds nothing to its base class."""
    has_more = cls.methods or cls.constants or len(child_names(cls)) < len(cls.members)
    return cls.name == cls.base and cls.base != "Module" and not has_more


def step(cls: Class | None, name: str) -> Step:
    """How Python reaches a member of a class."""
    if cls is None or name not in cls.positions:
        return name
    return (name,) if cls.base == "ModuleDict" else (cls.positions[name],)


def steps(cls: Class | None, path: tuple[str, ...]) -> list[Step]:
    found = []
    for name in path:
        found.append(step(cls, name))
        cls = cls.members[name].type.cls if cls and name in cls.members else None
    return found


def _passes_through(cls: Class, name: str) -> bool:
    layers = (instance.fields[name].layer for instance in cls.instances)
    return all(layer is not None and layer.name == "Identity" for layer in layers)


def _is_chain(cls: Class, forward: Function) -> bool:
    """Whether `forward` feeds one value through each child in turn."""
    if len(forward.body.inputs) != 2 or forward.defaults:
        return False
    receiver, value = forward.body.inputs
    calls = list(reversed(forward.body.ops))
    for name in child_names(cls):
        expected = [identity(Var(value.type, root=receiver, path=(name,))), identity(value)]
        call = calls[-1] if calls and calls[-1].kind == "prim::CallMethod" else None
        if (
            call
            and call.attributes["name"] == "forward"
            and [*map(identity, call.inputs)] == expected
        ):
            value = calls.pop().outputs[0]
        elif not _passes_through(cls, name):
            return False
    return not calls and identity(forward.body.outputs[0]) == identity(value)


def _choose_base(cls: Class, is_root: bool) -> None:
    names, forward = child_names(cls), cls.methods.get("forward")
    length = cls.methods.get("__len__")
    has_length = length is not None and length.body.outputs[0].equals(len(names))
    if cls.name not in _CONTAINERS and not (names and (has_length or is_numbered(cls))):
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
    elif cls.name == "Sequential" or not is_numbered(cls):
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
        if cls.base == "ModuleDict" or (cls.base != "Module" and is_numbered(cls)):
            cls.positions = {name: position for position, name in enumerate(child_names(cls))}
