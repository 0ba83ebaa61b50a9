"""Tells which functions are equal, whatever their variables are called."""

from __future__ import annotations

from collections.abc import Container, Hashable

from torchshim.migrate.decompile.analyses.effects import is_mutable
from torchshim.migrate.decompile.ir import Block, Class, Function, Op, Program, Type, Var, constant
from torchshim.migrate.decompile.ir_edits import identity


class Equality:
    """Numbers functions and classes, with one number for those that would be written alike.

    `ignored` lists inputs, by operator and position, that are compared by type only.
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
            counted = cls.base in ("Sequential", "ModuleList") and cls.is_numbered
            members = tuple(
                (
                    name,
                    member.role,
                    member.least_dtype,
                    is_mutable(member.type) and self._type(member.type),
                )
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
                return numbers[var.root], *(cls.step(n) if cls else n for cls, n in var.owners())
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
        called = self.of_function(op.callees[0]) if op.kind == "prim::CallFunction" else None
        signatures = frozenset(map(_signature, self._program.callees(op)))
        made = op.outputs[0].type.cls if op.kind == "prim::CreateObject" else None
        overload = op.operator.schema.overload if op.operator else None
        named = op.outputs[0].type.name if op.kind == "prim::TupleConstruct" else None
        return (
            op.kind,
            overload,
            repr(op.settings),
            called,
            signatures,
            named,
            made and self.of_class(made),
        )


def _signature(function: Function) -> Hashable:
    """What a caller relies on. A trace's methods are always called by position."""
    if function.is_traced and not function.defaults and not function.keyword_only:
        return ()
    defaults = tuple((name, identity(constant(v))) for name, v in function.defaults.items())
    return tuple(var.hint for var in function.body.inputs), defaults, function.keyword_only
