"""Removes what only TorchScript's compiler needed: casts, futures and reads of fixed attributes."""

from __future__ import annotations

from torchshim.migrate.decompile.analyses.effects import is_mutable
from torchshim.migrate.decompile.ir import Function, Op, Program, constant
from torchshim.migrate.decompile.ir_edits import Replacements, copy_of, reached, rewrite, users

_CASTS = ("prim::unchecked_cast", "prim::unchecked_unwrap_optional", "aten::wait")


def _reassigned(program: Program) -> set[str]:
    """The names of the attributes that any method but a constructor sets."""
    return {
        op.name
        for function in program.functions
        for op in function.body.walk()
        if op.kind == "prim::SetAttr"
        and (function.name != "__init__" or op.inputs[0] is not function.body.inputs[0])
    }


def _run_forks_at_once(op: Op, replacements: Replacements) -> list[Op] | None:
    if op.kind != "prim::fork":
        return None
    task = copy_of(op.blocks[0], op.inputs)
    replacements[op.outputs[0]] = task.outputs[0]
    return task.ops


def _normalise(function: Function, reassigned: set[str]) -> None:
    has_receiver = function.owner is not None and function.name != "__init__"
    receiver = function.body.inputs[0] if has_receiver and function.body.inputs else None

    def rule(op: Op, replacements: Replacements) -> list[Op] | None:
        if op.kind in _CASTS or op.kind == "aten::_unwrap_optional":
            value, (result,) = op.inputs[0], op.outputs
            replacements[result] = reached(value, (), result.type)
            check = Op("py::assert_not_none", [value], [])
            return [] if op.kind in _CASTS or value.type.kind != "Optional" else [check]
        # Our tracer adds it to keep libtorch from merging operators of different grad modes.
        if op.kind == "aten::resolve_neg" and function.is_traced:
            replacements[op.outputs[0]] = op.inputs[0]
            return []
        if op.kind == "prim::GetAttr":
            owner, name = op.inputs[0], op.name
            if (owner.root or owner) is receiver and name not in reassigned:
                replacements[op.outputs[0]] = reached(owner, (name,), op.outputs[0].type)
                return []
        return None

    rewrite(function.body, _run_forks_at_once)
    rewrite(function.body, rule)
    freeze_constant_lists(function)


def _only_reads(user: object) -> bool:
    """Whether an operator neither changes nor keeps the lists that it is given."""
    return (
        isinstance(user, Op)
        and user.operator is not None
        and not any(var.type.kind != "Tensor" for var in user.written)
        and not any(
            is_mutable(part)
            for out in user.outputs
            for part in out.type.items[:1]
            if part.kind != "Tensor"
        )
    )


def freeze_constant_lists(function: Function) -> None:
    """Makes a constant of each list of constants that nothing can change."""
    readers = users(function.body)

    def rule(op: Op, replacements: Replacements) -> list[Op] | None:
        if op.kind != "prim::ListConstruct":
            return None
        (result,) = op.outputs
        if any(not var.is_constant or is_mutable(var.type) for var in op.inputs):
            return None
        if not all(map(_only_reads, readers[result])):
            return None
        replacements[result] = constant([var.constant for var in op.inputs], result.type)
        return []

    rewrite(function.body, rule)


def normalise(program: Program) -> None:
    for cls in program.classes:
        # Keep only the top module's hooks. A submodule's hooks are already compiled into its
        # callers.
        if cls is not program.root.cls:
            for _, name in cls.hooks:
                cls.methods.pop(name, None)
            cls.hooks = []
    reassigned = _reassigned(program)
    for function in program.functions:
        _normalise(function, reassigned)
