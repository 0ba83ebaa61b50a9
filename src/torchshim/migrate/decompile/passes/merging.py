"""Tells which functions are equal, whatever their variables are called."""

from __future__ import annotations

import collections
import re
from collections.abc import Container, Hashable
from typing import Any

from torchshim.migrate.decompile.editing import identity
from torchshim.migrate.decompile.effects import is_mutable
from torchshim.migrate.decompile.ir import Block, Class, Function, Op, Program, Type, Var, constant
from torchshim.migrate.decompile.passes.containers import is_numbered, steps


class Equality:
    """Numbers functions and classes, with one number for those that would be written alike.

    Of each `ignored` input, given by its operator and position, only the type counts.
    """

    def __init__(self, program: Program, ignored: Container[tuple[Op, int]] = ()) -> None:
        self._program, self._ignored = program, ignored
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[Function | Class, int] = {}

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def of_function(self, function: Function) -> int:
        if function not in self._known:
            self._known[function] = self._number((function.name, self.code(function)))
        return self._known[function]

    def of_class(self, cls: Class) -> int:
        if cls not in self._known:
            # A script class's methods may mention the class itself.
            self._known[cls] = self._number(cls.qualified_name)
            # A container's constructor takes any number of layers.
            counted = cls.base in ("Sequential", "ModuleList") and is_numbered(cls)
            members = tuple(
                (name, member.role, is_mutable(member.type) and self._type(member.type))
                for name, member in cls.members.items()
                if not (counted and member.role == "module")
            )
            methods = tuple(map(self.of_function, cls.methods.values()))
            key = cls.qualified_name, cls.base, members, tuple(cls.constants), methods, *cls.hooks
            self._known[cls] = self._number(key)
        return self._known[cls]

    def code(self, function: Function) -> Hashable:
        parameters = tuple(self._type(var.type) for var in function.body.inputs[1:])
        return parameters, _signature(function), self._block(function.body, {})

    def _type(self, type: Type) -> Hashable:
        is_module = type.cls is not None and type.cls.is_module
        return "Module" if is_module else (type.kind, type.name, *map(self._type, type.items))

    def _block(self, block: Block, numbers: dict[Var, int]) -> Hashable:
        def declare(variables: list[Var]) -> int:
            for var in variables:
                numbers[var] = len(numbers)
            return len(variables)

        def read(var: Var) -> Hashable:
            if var.root is not None:
                return numbers[var.root], *steps(var.root.type.cls, var.path)
            return ("constant", identity(var)) if var.is_constant else numbers[var]

        inputs = declare(block.inputs)
        ops = tuple(
            (
                self._operation(op),
                tuple(
                    var.type if (op, i) in self._ignored else read(var)
                    for i, var in enumerate(op.inputs)
                ),
                tuple(self._block(inner, numbers) for inner in op.blocks),
                declare(op.outputs),
            )
            for op in block.ops
        )
        return inputs, ops, tuple(map(read, block.outputs))

    def _operation(self, op: Op) -> Hashable:
        def setting(value: Any) -> Hashable:
            return self.of_function(value) if isinstance(value, Function) else repr(value)

        settings = tuple((k, setting(v)) for k, v in op.attributes.items() if k != "callees")
        signatures = frozenset(map(_signature, self._program.callees(op)))
        made = op.outputs[0].type.cls if op.kind == "prim::CreateObject" else None
        overload = op.operator.schema.overload if op.operator else None
        named = op.outputs[0].type.name if op.kind == "prim::TupleConstruct" else None
        return op.kind, overload, settings, signatures, named, made and self.of_class(made)


def _signature(function: Function) -> Hashable:
    """What a caller relies on. A trace's methods are always called by position."""
    if function.is_traced and not function.defaults and not function.keyword_only:
        return ()
    defaults = tuple((name, identity(constant(v))) for name, v in function.defaults.items())
    return tuple(var.hint for var in function.body.inputs), defaults, function.keyword_only


def _note_unhooked_calls(program: Program) -> None:
    inner = (cls for cls in program.classes if cls is not program.root.cls)
    names = {cls.name: None for cls in inner for m in cls.methods if re.fullmatch(r"forward\d+", m)}
    if names:
        program.notes.append(
            f"the trace ran other code on later calls of {', '.join(names)}, so those calls go to "
            "forward1, forward2 and so on, and do not run that module's own hooks"
        )


def merge_repeated_calls(program: Program) -> None:
    """A trace gives a module `forward1` for its second call. Drops those that repeat `forward`."""
    calls: dict[tuple[Class | None, str], list[Op]] = collections.defaultdict(list)
    for op in (op for function in program.functions for op in function.body.walk()):
        if op.kind == "prim::CallMethod":
            calls[op.inputs[0].type.cls, op.attributes["name"]].append(op)
    _, *below = (module.cls for _, module in program.root.named_modules())
    equality = Equality(program)
    # Children first, since their names for their methods are part of their parents' code.
    for cls in dict.fromkeys(reversed(below)):
        first_of: dict[Hashable, str] = {}
        for name in [name for name in cls.methods if re.fullmatch(r"forward\d*", name)]:
            if (first := first_of.setdefault(equality.code(cls.methods[name]), name)) != name:
                del cls.methods[name]
                for op in calls[cls, name]:
                    op.attributes["name"] = first
    _note_unhooked_calls(program)
