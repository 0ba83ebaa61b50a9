"""Restores `torch.finfo(x.dtype).min` and `.max`, whose float32 values overflow after a cast."""

from __future__ import annotations

import torch

from torchshim.migrate.decompile import traits
from torchshim.migrate.decompile.ir import FLOAT, TENSOR, Op, Program, Var, constant, pure_call
from torchshim.migrate.decompile.ir_edits import Replacements, rewrite
from torchshim.migrate.decompile.ir_reader import new_op
from torchshim.migrate.decompile.rewrites.placement import is_baked
from torchshim.migrate.decompile.rewrites.simplification import drop_dead_code


def _extreme(var: Var) -> float | None:
    """Its value if that is float32's largest or smallest, even when wrapped in a tensor."""
    while (op := var.made_by("aten::to", "aten::detach", "aten::lift_fresh")) is not None:
        var = op.inputs[0]
    value = var.constant
    if isinstance(value, torch.Tensor) and value.dim() == 0 and not value.is_meta:
        value = value.item()
    is_extreme = isinstance(value, float) and abs(value) == torch.finfo(torch.float32).max
    return value if is_extreme else None


def follow_the_limits(program: Program) -> None:
    def rule(op: Op, _: Replacements) -> list[Op] | None:
        is_fill = op.kind.removesuffix("_") in traits.FILL and "out" not in op.arguments
        limits: list[Op] = []
        for position, var in enumerate(op.inputs[1:] if is_fill else (), 1):
            takes_number = var.type != TENSOR or op.kind.startswith("aten::masked_fill")
            if takes_number and (number := _extreme(var)) and is_baked(program, method, op):
                limits.append(
                    pure_call("within_range", [op.inputs[0], constant(number)], Var(FLOAT))
                )
                limits[-1].guess(1, limits[-1].inputs[1], "was finfo")
                op.inputs[position] = limits[-1].outputs[0]
                if var.type == TENSOR:
                    op.operator = new_op(op.kind, op.inputs, Var(TENSOR), op).operator
        return [*limits, op] if limits else None

    for method in program.functions:
        if rewrite(method.body, rule):
            drop_dead_code(method.body)
