"""In a torchshim trace that is one flat graph, turns operators back into calls of layers."""

from __future__ import annotations

import contextlib
import dataclasses

from torchshim.migrate.decompile.ir import Block, Class, Function, Op, Program, Type, Var
from torchshim.migrate.decompile.ir_edits import Replacements, reached, rewrite
from torchshim.migrate.decompile.stock.constructors import stock_name
from torchshim.migrate.decompile.stock.terms import Expression, Mismatch
from torchshim.migrate.decompile.stock.traced import match_operator


def _owner(tensor: Var) -> Var | None:
    """The module below `self` that has this attribute."""
    if tensor.root is None or len(tensor.path) < 2:
        return None
    declared: Type = tensor.root.type
    for name in tensor.path[:-1]:
        if declared.cls is None or name not in declared.cls.members:
            return None
        declared = declared.cls.members[name].type
    return reached(tensor.root, tensor.path[:-1], declared)


def _as_method(op: Op, owner: Var, given: Var, cls: Class) -> Function:
    receiver, argument = Var(owner.type, "self"), Var(given.type, "input")
    result = Var(op.outputs[0].type)

    def inside(var: Var) -> Var:
        is_own = var.root is owner.root and var.path[:-1] == owner.path
        return reached(receiver, var.path[-1:], var.type) if is_own else var

    inputs = [argument if var is given else inside(var) for var in op.inputs]
    inner = dataclasses.replace(op, inputs=inputs, outputs=[result])
    name = f"{cls.qualified_name}.forward{len(cls.methods) or ''}"
    body = Block([receiver, argument], [inner], [result])
    return Function(name, body, result.type, {}, (), cls, is_traced=True)


def restore_calls(program: Program) -> None:
    bare = {
        cls: name
        for cls in program.classes
        if cls.qualified_name == cls.name and not cls.methods and not cls.constants
        if len(cls.instances) == 1 and (name := stock_name(cls))
    }

    def rule(op: Op, _: Replacements) -> list[Op] | None:
        weight = op.arguments.get("weight")
        owner = None if weight is None else _owner(weight)
        cls = None if owner is None else owner.type.cls
        if owner is None or cls is None or cls not in bare or len(op.outputs) != 1:
            return None
        given = op.arguments.get("indices", op.inputs[0])
        method = _as_method(op, owner, given, cls)
        with contextlib.suppress(Mismatch):
            match_operator(bare[cls], cls.instances[0], Expression(method))
            cls.methods[method.name] = method
            inputs, name = [owner, given], method.name
            return [Op("prim::CallMethod", inputs, op.outputs, name=name, source=op.source)]
        return None

    for function in program.functions if bare else ():
        # Attention reads the weights of its `out_proj`, and is recognised as a whole.
        if function.owner is None or not stock_name(function.owner):
            rewrite(function.body, rule)
