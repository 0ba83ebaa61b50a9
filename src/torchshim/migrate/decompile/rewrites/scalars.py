"""Turns `x * tensor(0.5)` back into `x * 0.5` where that gives the same dtype.

A trace stores each Python number as a tensor without dimensions. A float64 one promotes an integer
tensor, or another without dimensions, further than a Python float would. So a float is restored
only beside a tensor that is known to be floating and to have a dimension, or where a float64 result
would make a later layer fail.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from torchshim.migrate.decompile import traits
from torchshim.migrate.decompile.analyses.call_graph import outermost_traces, private_callees
from torchshim.migrate.decompile.analyses.effects import tags_of
from torchshim.migrate.decompile.analyses.weighted_inputs import weighted_inputs
from torchshim.migrate.decompile.ir import Function, Op, Program, Var, constant
from torchshim.migrate.decompile.reading import new_op
from torchshim.migrate.decompile.scaffolding import DTYPES, from_code
from torchshim.migrate.decompile.traits import kinds

_TAKE_A_NUMBER = kinds("add sub rsub mul div floor_divide remainder pow eq ne lt le gt ge")
_COMMUTE = kinds("add mul")
# Their results are floating, and have at least this many dimensions.
_LAYERS = {
    **dict.fromkeys(kinds("linear embedding layer_norm rms_norm"), 1),
    **dict.fromkeys(kinds("batch_norm group_norm instance_norm scaled_dot_product_attention"), 2),
}
_SPATIAL = ("conv", "pool", "upsample", "grid_sampler")


class _Known(NamedTuple):
    """Lower bounds on what a tensor, or each tensor of a list, is like."""

    rank: int = 0
    is_floating: bool = False


def _of_tensor(tensor: Any) -> _Known:
    is_tensor = isinstance(tensor, torch.Tensor)
    return _Known(tensor.dim(), tensor.is_floating_point()) if is_tensor else _Known()


def _length(var: Var | None) -> int:
    if var is not None and isinstance(var.constant, list):
        return len(var.constant)
    return len(var.op.inputs) if var and var.op and var.op.kind == "prim::ListConstruct" else 0


def _shape_rule(op: Op, tensors: list[_Known]) -> _Known:
    kind, arguments = op.kind.removesuffix("_"), op.arguments
    first = tensors[0] if tensors else _Known()
    joined = _Known(max((t.rank for t in tensors), default=0), any(t.is_floating for t in tensors))
    if kind in _LAYERS:
        return _Known(max(_LAYERS[kind], first.rank), first.is_floating or joined.is_floating)
    if any(word in kind for word in _SPATIAL):
        return _Known(max(2, first.rank), joined.is_floating)
    if kind in traits.KEEP_THE_RANK or torch.Tag.pointwise in tags_of(op):
        is_quotient = kind == "aten::div" and "rounding_mode" not in arguments
        floats = any(var.type.kind == "Float" for var in op.inputs[1:2])
        is_floating = joined.is_floating or floats or is_quotient or kind in traits.GIVE_FLOATS
        rank = max(joined.rank, "dim" in arguments, _length(arguments.get("dims")))
        return _Known(rank, is_floating and kind not in traits.GIVE_BOOLS)
    if kind in kinds("view reshape zeros ones full empty new_zeros new_ones"):
        return _Known(_length(arguments.get("size") or arguments.get("shape")), first.is_floating)
    if kind in kinds("unsqueeze stack"):
        return first._replace(rank=first.rank + 1)
    if kind in kinds("flatten unflatten arange"):
        return first._replace(rank=1)
    if kind in kinds("select unbind") or (kind == "aten::squeeze" and "dim" in arguments):
        return first._replace(rank=max(0, first.rank - max(1, _length(arguments["dim"]))))
    if kind == "aten::matmul":
        return joined._replace(rank=max(0, joined.rank - 1))
    if kind in traits.REDUCE and "keepdim" in arguments:
        dims = _length(arguments.get("dim"))
        kept = max(first.rank, dims)
        rank = kept if arguments["keepdim"].equals(True) else kept - (dims or kept)
        return _Known(rank, first.is_floating or kind not in kinds("sum amax amin"))
    if kind == "aten::type_as" or (kind == "aten::to" and "other" in arguments):
        return first._replace(is_floating=tensors[1].is_floating)
    return first if kind == "aten::to" else _Known()


class _Restoration:
    def __init__(self, private: dict[Op, Function], has_narrow_ints: bool) -> None:
        self.private, self.has_narrow_ints = private, has_narrow_ints
        self.known: dict[Var, _Known] = {}
        self.items: dict[Var, list[_Known]] = {}
        self.weighted: set[Var] = set()
        self.changed: set[Var] = set()
        self.arguments: set[Var] = set()  # the caller's, which no cast in the program has reached

    def of(self, var: Var) -> _Known:
        return self.known.get(var) or _of_tensor(next(iter(var.known_values()), None))

    def number(self, var: Var, beside: Var, result: Var) -> Var | None:
        """The Python number that may stand for an operand."""
        other = self.of(beside)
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

    def learn(self, op: Op) -> None:
        tensors = [
            self.of(var) for var in op.inputs if any(p.kind == "Tensor" for p in var.type.parts())
        ]
        if op in self.private:
            callee = self.private[op]
            self.known.update(zip(callee.body.inputs, map(self.of, op.inputs), strict=True))
            self.run(callee)
            result = callee.body.outputs[0]
            self.known[op.outputs[0]] = self.of(result)
            self.items[op.outputs[0]] = self.items.get(result, [])
        elif op.kind == "prim::TupleConstruct":
            self.items[op.outputs[0]] = [self.of(var) for var in op.inputs]
        elif op.kind == "prim::TupleUnpack":
            self.known.update(zip(op.outputs, self.items.get(op.inputs[0], []), strict=False))
        elif op.kind == "prim::ListConstruct" and tensors:
            self.known[op.outputs[0]] = _Known(*map(min, zip(*tensors, strict=True)))
        elif op.kind == "prim::ListUnpack":
            self.known.update(dict.fromkeys(op.outputs, self.of(op.inputs[0])))
        elif op.operator and len(op.outputs) == 1:
            known = tensors[0] if op.written and tensors else _shape_rule(op, tensors)
            if (dtype := op.arguments.get("dtype")) and not dtype.equals(None):
                is_floating = dtype.is_constant and DTYPES[dtype.constant].is_floating_point
                known = known._replace(is_floating=is_floating)
            self.known[op.outputs[0]] = known

    def run(self, function: Function) -> None:
        ops = function.body.ops
        self.changed.update(var for op in ops for var in op.written)
        for index, op in enumerate(ops):
            ops[index] = self.restored(op)
            self.learn(ops[index])


def _dtypes(program: Program) -> set[torch.dtype]:
    """Those that it casts to, and those of its modules' tensors and its larger constants."""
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
