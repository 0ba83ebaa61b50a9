"""Finds the values of a trace that must have the dtype of its weights for it to run at all."""

from __future__ import annotations

from torchshim.migrate.decompile import traits
from torchshim.migrate.decompile.ir import Function, Op, Var


def _passes_on_the_dtype(op: Op) -> bool:
    """Whether a float64 operand with dimensions would make its result float64."""
    is_view = op.operator is not None and bool(op.operator.aliased) and not op.written
    return op.kind in traits.PROMOTE or (is_view and op.kind != "aten::to")


def weighted_inputs(function: Function, private: dict[Op, Function], found: set[Var]) -> None:
    """Adds to `found` each value whose dtype reaches a layer, here or in a method that it calls."""
    for op in reversed(function.body.ops):
        if (callee := private.get(op)) is not None:
            found.update(callee.body.outputs if op.outputs[0] in found else ())
            weighted_inputs(callee, private, found)
            pairs = zip(op.inputs, callee.body.inputs, strict=True)
            found.update(argument for argument, parameter in pairs if parameter in found)
        elif op.kind in traits.NEED_THE_WEIGHTS_DTYPE:
            found.add(op.inputs[0])
        elif not found.isdisjoint(op.outputs) and _passes_on_the_dtype(op):
            found.update(op.inputs)
