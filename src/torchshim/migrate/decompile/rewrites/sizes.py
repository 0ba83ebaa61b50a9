"""A trace does arithmetic on sizes through tensors. This makes plain ints of them again."""

from __future__ import annotations

import torch

from torchshim.migrate.decompile.analyses.call_graph import outermost_traces, private_callees
from torchshim.migrate.decompile.analyses.signs import Sign, sign
from torchshim.migrate.decompile.ir import INT, Function, Op, Program, Var, constant
from torchshim.migrate.decompile.ir_edits import Replacements, resolved, users
from torchshim.migrate.decompile.ir_reader import new_op

_TO_NUMBER = ("aten::Int", "aten::IntImplicit", "aten::ScalarImplicit")
_ON_INTS = {
    "aten::add": "aten::add",
    "aten::sub": "aten::sub",
    "aten::rsub": "aten::sub",
    "aten::mul": "aten::mul",
    "aten::neg": "aten::neg",
    "aten::floor_divide": "aten::floordiv",
    "aten::remainder": "aten::remainder",
    "aten::div": "aten::floordiv",
}


class _Conversion:
    """Converts one traced function, and the functions that only it calls."""

    def __init__(self, function: Function, private: dict[Op, Function]) -> None:
        self.function, self.private = function, private
        self.readers = users(function.body)
        self.numbers: dict[Var, Var] = {}
        self.number_items: dict[Var, set[int]] = {}
        self.replacements: Replacements = {}
        self.ops: list[Op] = []

    def number(self, var: Var) -> Var | None:
        value = var.constant
        if isinstance(value, torch.Tensor) and value.shape == () and value.dtype == torch.int64:
            return None if value.is_meta else constant(int(value))
        return var if var.type == INT else self.numbers.get(var)

    def stands_for(self, tensor: Var, number: Var) -> None:
        self.numbers[tensor] = number
        number.hint = number.hint or tensor.hint

    def as_tensor(self, var: Var, user: Op) -> Var:
        if var not in self.numbers:
            return var
        tensor = Var(var.type)
        self.ops.append(new_op("prim::NumToTensor", [self.numbers[var]], tensor, user))
        if var in user.written or (user.operator and user.operator.aliased):
            self.replacements[var] = tensor  # from here on, it may change as a tensor
        return tensor

    def arithmetic(self, op: Op) -> bool:
        kind, in_place = op.kind.removesuffix("_"), op.kind.endswith("_")
        operands, options = op.inputs[:2], op.inputs[2:]
        numbers = [number for var in operands if (number := self.number(var)) is not None]
        if kind not in _ON_INTS or len(numbers) != len(operands):
            return False
        if not any(var in self.numbers for var in operands[: 1 if in_place else 2]):
            return False
        mode = options[0].constant if options else None
        if mode not in (("floor", "trunc") if kind == "aten::div" else (None, 1)):
            return False
        result = Var(INT)
        if mode == "trunc" and Sign.UNKNOWN in map(sign, numbers):
            self.ops.append(Op("py::truncating_div", numbers, [result]))
        elif kind in ("aten::add", "aten::sub") and numbers[1].equals(0):
            result = numbers[0]
        else:
            numbers = numbers[::-1] if kind == "aten::rsub" else numbers
            self.ops.append(new_op(_ON_INTS[kind], numbers, result, op))
        for tensor in (op.outputs[0], *op.written):
            self.stands_for(tensor, result)
        return True

    def call(self, op: Op, callee: Function) -> None:
        inner = _Conversion(callee, self.private)
        for index, (argument, parameter) in enumerate(
            zip(op.inputs, callee.body.inputs, strict=True)
        ):
            is_changed = any(
                isinstance(user, Op) and parameter in user.written
                for user in inner.readers[parameter]
            )
            if argument in self.numbers and not is_changed:
                op.inputs[index] = self.numbers[argument]
                callee.body.inputs[index] = inner.numbers[parameter] = Var(INT, parameter.hint)
            else:
                op.inputs[index] = self.as_tensor(argument, op)
        (result,) = op.outputs
        unpacks = (
            getattr(user, "kind", "") == "prim::TupleUnpack" for user in self.readers[result]
        )
        positions = inner.run(may_return_numbers=result.type.kind != "Tuple" or all(unpacks))
        self.ops.append(op)
        if result.type.kind == "Tuple":
            self.number_items[result], result.type = positions, callee.result
        elif positions:
            self.retype(op, 0)

    def retype(self, op: Op, index: int) -> None:
        tensor, op.outputs[index] = op.outputs[index], Var(INT, op=op)
        self.stands_for(tensor, op.outputs[index])

    def convert(self, op: Op) -> None:
        first = op.inputs[0] if op.inputs else Var(INT)
        if op.kind == "prim::NumToTensor" and first.type == INT:
            self.stands_for(op.outputs[0], first)
        elif op.kind in _TO_NUMBER and (number := self.number(first)) is not None:
            self.replacements[op.outputs[0]] = number
        elif op in self.private:
            self.call(op, self.private[op])
        elif not self.arithmetic(op):
            op.inputs = [self.as_tensor(var, op) for var in op.inputs]
            self.ops.append(op)
            for index in self.number_items.get(first, ()):
                self.retype(op, index)

    def run(self, *, may_return_numbers: bool) -> set[int]:
        """Returns the positions, in the result or its tuple, that now hold ints."""
        body = self.function.body
        for op in body.ops:
            op.inputs = [resolved(var, self.replacements) for var in op.inputs]
            self.convert(op)
        result = resolved(body.outputs[0], self.replacements)
        packing = result.made_by("prim::TupleConstruct")
        positions = set()
        if not may_return_numbers:
            result = self.as_tensor(result, body.ops[-1]) if body.ops else result
        elif result in self.numbers:
            result, positions = self.numbers[result], {0}
        elif packing is not None and not result.type.fields:
            for index, item in enumerate(packing.inputs):
                boxing = item.made_by("prim::NumToTensor")
                if (
                    boxing
                    and boxing.inputs[0].type == INT
                    and item not in self.replacements.values()
                ):
                    packing.inputs[index] = boxing.inputs[0]
                    positions.add(index)
            result.type = result.type._replace(items=tuple(var.type for var in packing.inputs))
        body.ops, body.outputs, self.function.result = self.ops, [result], result.type
        return positions


def unbox_sizes(program: Program) -> None:
    private = private_callees(program)
    for function in outermost_traces(program, private):
        _Conversion(function, private).run(may_return_numbers=False)
