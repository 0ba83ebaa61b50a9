"""What a trace's operators show about the ranks and dtypes of its tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from torchshim.migrate.decompile import traits
from torchshim.migrate.decompile.analyses.effects import tags_of
from torchshim.migrate.decompile.ir import Function, Op, Var
from torchshim.migrate.decompile.scaffolding import DTYPES
from torchshim.migrate.decompile.traits import kinds

# Their results are floating, and have at least this many dimensions.
_LAYERS = {
    **dict.fromkeys(kinds("linear embedding layer_norm rms_norm"), 1),
    **dict.fromkeys(kinds("batch_norm group_norm instance_norm scaled_dot_product_attention"), 2),
}
_SPATIAL = ("conv", "pool", "upsample", "grid_sampler")


class _Known(NamedTuple):
    """A tensor's least rank, and whether it is surely floating. For a list, that of each item."""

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


class TensorFacts:
    """Learns from a function's operators, which it is given in order."""

    def __init__(self) -> None:
        self.known: dict[Var, _Known] = {}
        self.items: dict[Var, list[_Known]] = {}

    def of(self, var: Var) -> _Known:
        return self.known.get(var) or _of_tensor(next(iter(var.known_values()), None))

    def pass_on(self, sources: list[Var], targets: list[Var]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self.known[target], self.items[target] = self.of(source), self.items.get(source, [])

    def learn(self, op: Op) -> None:
        tensors = [
            self.of(var) for var in op.inputs if any(p.kind == "Tensor" for p in var.type.parts())
        ]
        if op.kind == "prim::TupleConstruct":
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


def _passes_on_the_dtype(op: Op) -> bool:
    """Whether a float64 operand with dimensions would make its result float64."""
    is_view = op.operator is not None and bool(op.operator.aliased) and not op.written
    return op.kind in traits.PROMOTE or (is_view and op.kind != "aten::to")


def weighted_inputs(function: Function, private: dict[Op, Function], found: set[Var]) -> None:
    """Adds to `found` each value that must have the weights' dtype for the trace to run at all."""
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
