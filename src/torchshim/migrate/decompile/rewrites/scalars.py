"""Turns `x * tensor(0.5)` back into `x * 0.5` where that gives the same dtype.

A trace stores each Python number as a tensor without dimensions. A float64 one promotes an integer
tensor, or another without dimensions, further than a Python float would. So a float is restored
only if the other operand is known to be floating and to have a dimension, or if a float64 result
would make a later layer fail.
"""

from __future__ import annotations

import torch

from torchshim.migrate.decompile.analyses.call_graph import outermost_traces, private_callees
from torchshim.migrate.decompile.analyses.tensor_facts import TensorFacts, weighted_inputs
from torchshim.migrate.decompile.ir import Function, Op, Program, Var, constant
from torchshim.migrate.decompile.ir_reader import new_op
from torchshim.migrate.decompile.scaffolding import DTYPES, from_code
from torchshim.migrate.decompile.traits import kinds

_TAKE_A_NUMBER = kinds("add sub rsub mul div floor_divide remainder pow eq ne lt le gt ge")
_COMMUTE = kinds("add mul")


class _Restoration:
    def __init__(self, private: dict[Op, Function], has_narrow_ints: bool) -> None:
        self.private, self.has_narrow_ints = private, has_narrow_ints
        self.facts = TensorFacts()
        self.weighted: set[Var] = set()
        self.changed: set[Var] = set()
        self.arguments: set[Var] = set()  # the top module's inputs, before any cast

    def number(self, var: Var, beside: Var, result: Var) -> Var | None:
        """The Python number that may stand for an operand."""
        other = self.facts.of(beside)
        # Without dimensions, a narrower int would be promoted by a tensor but not by a number.
        may_be_narrow = self.has_narrow_ints and beside not in self.arguments
        takes_int = other.is_floating or other.rank > 0 or not may_be_narrow
        if var in self.changed:
            return None
        if (boxing := var.made_by("prim::NumToTensor")) and boxing.inputs[0].type.kind == "Int":
            return boxing.inputs[0] if takes_int else None
        tensor = var.constant
        if not isinstance(tensor, torch.Tensor) or tensor.dim() or tensor.is_meta:
            return None
        takes_float = (other.is_floating and other.rank > 0) or result in self.weighted
        fits = {torch.float64: takes_float, torch.int64: takes_int}
        return constant(tensor.item()) if fits.get(tensor.dtype) else None

    def restored(self, op: Op) -> Op:
        kind = op.kind.removesuffix("_")
        if kind not in _TAKE_A_NUMBER or any(v.type.kind != "Tensor" for v in op.inputs[:2]):
            return op
        first, second, *options = op.inputs
        number = self.number(second, first, op.outputs[0])
        if number is None and op.kind in _COMMUTE and all(var.equals(1) for var in options):
            first, number = second, self.number(first, second, op.outputs[0])
        if number is None:
            return op
        scalar_form = new_op(op.kind, [first, number, *options], op.outputs[0], op)
        op.outputs[0].op = chosen = scalar_form if scalar_form.operator else op
        return chosen

    def run(self, function: Function) -> None:
        ops = function.body.ops
        self.changed.update(var for op in ops for var in op.written)
        for index, op in enumerate(ops):
            op = ops[index] = self.restored(op)
            if (callee := self.private.get(op)) is not None:
                self.facts.pass_on(op.inputs, callee.body.inputs)
                self.run(callee)
                self.facts.pass_on(callee.body.outputs, op.outputs)
            else:
                self.facts.learn(op)


def _dtypes(program: Program) -> set[torch.dtype]:
    """The dtypes of the program's casts, and of its tensors that have dimensions."""
    ops = list(program.ops)
    codes = (op.arguments["dtype"].constant for op in ops if "dtype" in op.arguments)
    fields = (v for cls in program.classes for each in cls.instances for v in each.fields.values())
    values = (*fields, *(var.constant for op in ops for var in op.inputs))
    held = {each.dtype for each in values if isinstance(each, torch.Tensor) and each.dim()}
    return held | {from_code(code, DTYPES) for code in codes}


def restore_numbers(program: Program) -> None:
    private, dtypes = private_callees(program), _dtypes(program)
    narrow_ints = {torch.uint8, torch.int8, torch.int16, torch.int32}
    restoration = _Restoration(private, has_narrow_ints=bool(dtypes & narrow_ints))
    for function in outermost_traces(program, private):
        if torch.float64 not in dtypes:
            weighted_inputs(function, private, restoration.weighted)
        if function.owner is program.root.cls:
            restoration.arguments.update(function.body.inputs)
        restoration.run(function)
