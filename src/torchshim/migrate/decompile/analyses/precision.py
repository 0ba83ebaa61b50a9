"""Which tensors stay float32 when a model is cast to a narrower dtype, and where that fails.

Such a tensor is called "wide" here and in `rewrites/precision.py`. The others take the model's
dtype.
"""

from __future__ import annotations

import collections
import inspect
from collections.abc import Container, Hashable, Iterable, Iterator
from typing import NamedTuple

import torch

from torchshim.migrate.decompile import traits
from torchshim.migrate.decompile.analyses.effects import tags_of
from torchshim.migrate.decompile.analyses.flows import Read, flows, reachable
from torchshim.migrate.decompile.ir import TENSOR, Instance, Layer, Op, Program, Var, constant

_PACK = traits.kinds(prim="TupleConstruct ListConstruct")
_UNPACK = traits.kinds(prim="TupleUnpack ListUnpack")
_NOT_FLOATING = ("mask", "index", "indices", "batch_sizes", "offsets", "target")


class Operand(NamedTuple):
    """The input at a position of an operator."""

    op: Op
    position: int

    @property
    def var(self) -> Var:
        return self.op.inputs[self.position]


def _place(source: Read | Hashable) -> Hashable:
    var = source.var if isinstance(source, Read) else source
    return var.root or var if isinstance(var, Var) and not var.path else var


def _stock_layer(op: Op) -> Instance | None:
    cls = op.inputs[0].type.cls if op.kind == "prim::CallMethod" else None
    return cls.instances[0] if cls and cls.instances and cls.instances[0].layer else None


def _first_weight(op: Op) -> Var | None:
    """A recurrent operator takes a list of weights, which freezing may have made one constant."""
    weight = op.arguments.get("weight") or op.arguments.get("params")
    if weight is not None and isinstance(weight.constant, list):
        return next(map(constant, weight.constant), None)
    listed = weight.made_by("prim::ListConstruct") if weight else None
    return next(iter(listed.inputs), None) if listed else weight


def is_layer(op: Op) -> bool:
    """Whether it computes with the model's weights, and so takes and gives only their dtype."""
    if op.kind in traits.NEED_ONE_DTYPE:
        return (weight := _first_weight(op)) is not None and weight.role == "parameter"
    if (module := _stock_layer(op)) is None or module.cls.name.startswith("Embedding"):
        return False
    values = (value for _, each in module.named_modules() for value in each.fields.values())
    return any(isinstance(value, torch.Tensor) and value.is_floating_point() for value in values)


def _items(operand: Operand) -> Iterator[Operand]:
    if (packing := operand.var.made_by(*_PACK)) is not None:
        for position in range(len(packing.inputs)):
            yield from _items(Operand(packing, position))
    elif operand.var.type == TENSOR:
        tensor = operand.var.constant
        is_number = isinstance(tensor, torch.Tensor) and not tensor.dim()
        yield from [] if is_number else [operand]


def _parameters(layer: Layer) -> list[str]:
    return list(inspect.signature(getattr(torch.nn, layer.name).forward).parameters)


def alike_operands(op: Op) -> list[Operand]:
    """The tensors that must all have one dtype, if they are floating."""
    names: Iterable[str] = ()
    if (module := _stock_layer(op)) and module.layer and is_layer(op):
        names = _parameters(module.layer)
    elif op.kind in traits.NEED_ONE_DTYPE or op.kind.removesuffix("_") in traits.STORE:
        names = op.arguments
    named = zip(range(len(op.inputs)), names, strict=False)
    skipped = _NOT_FLOATING if op.operator and op.kind != "aten::binary_cross_entropy" else ()
    floating = (position for position, name in named if not name.endswith(skipped))
    return [item for position in floating for item in _items(Operand(op, position))]


def may_not_be_floating(operand: Operand) -> bool:
    """Whether it is passed to a stock layer as a mask or a target, which need not be floating."""
    if (module := _stock_layer(operand.op)) is None or module.layer is None:
        return False
    return _parameters(module.layer)[operand.position].endswith(_NOT_FLOATING)


def dtype_giver(op: Op) -> Var | None:
    """The operand whose dtype the others must take: a weight, or the target of a store."""
    is_store = op.kind.removesuffix("_") in traits.STORE
    held = op.inputs[:1] if is_store else [_first_weight(op), op.arguments.get("running_mean")]
    return next((var for var in held if var is not None and var.type == TENSOR), None)


def _dtype_sources(op: Op) -> list[Var]:
    """The inputs that make its results wide if they are."""
    arguments = op.arguments
    has_own_dtype = "dtype" in arguments and not arguments["dtype"].equals(None)
    if has_own_dtype or op.kind in traits.GIVE_BOOLS | traits.GIVE_POSITIONS or is_layer(op):
        return []
    if op.kind in ("aten::type_as", "aten::to") and "other" in arguments:
        return [arguments["other"]]
    if op.kind in traits.NEED_ONE_DTYPE:
        return [weight] if (weight := dtype_giver(op)) else op.inputs
    promotes = torch.Tag.pointwise in tags_of(op) or op.kind in ("aten::where", "aten::outer")
    return op.inputs if op.operator is None or (promotes and not op.written) else op.inputs[:1]


class Precision:
    def __init__(self, program: Program) -> None:
        self._widens: dict[Hashable, list[Hashable]] = collections.defaultdict(list)
        self._made_from: dict[Hashable, list[Hashable]] = collections.defaultdict(list)
        for function in program.functions:
            for source, target in flows(program, function):
                self._connect(_place(source), target, tolerates_rounding=True)
        items = {op: self._packed(op.inputs[0]) for op in program.ops if op.kind in _UNPACK}
        for op in program.ops:
            if (packed := items.get(op)) and len(packed) == len(op.outputs):
                for item, result in zip(packed, op.outputs, strict=True):
                    self._connect(_place(item), result, tolerates_rounding=True)
            elif not op.blocks and not program.callees(op):
                self._connect_results(op)

    def _connect(self, source: Hashable, target: Hashable, *, tolerates_rounding: bool) -> None:
        self._widens[source].append(target)
        self._made_from[target] += [source] * tolerates_rounding

    def _connect_results(self, op: Op) -> None:
        layer, is_view = _stock_layer(op), bool(op.operator and op.operator.aliased)
        tolerates = op.kind in traits.TOLERATE_ROUNDING or (is_view and not op.written)
        tolerates |= layer is not None and "Dropout" in layer.cls.name
        results = op.outputs[:1] if op.kind in traits.GIVE_POSITIONS_SECOND else op.outputs
        for result in (var for var in results if TENSOR in var.type.parts()):
            for source in _dtype_sources(op):
                self._connect(_place(source), result, tolerates_rounding=tolerates)

    def _packed(self, var: Var) -> list[Var]:
        """The items of a tuple, which may have been made in a caller or a callee."""
        place = _place(var)
        while len(sources := self._made_from[place]) == 1:
            place = sources[0]
        packing = place.made_by(*_PACK) if isinstance(place, Var) else None
        return packing.inputs if packing else []

    def wide(self, starts: Iterable[Var], rounded: Container[Var] = ()) -> set[Hashable]:
        """All that is wide if `starts` are, and if the `rounded` values take the model's dtype."""
        places = [_place(var) for var in starts if var not in rounded]
        return reachable(self._widens, places, rounded).union(places)

    def rounded_anyway(self, operands: Iterable[Operand]) -> set[Hashable]:
        """The values that can be rounded early at little cost, as these operands are rounded."""
        places = [_place(operand.var) for operand in operands]
        return reachable(self._made_from, places).union(places)
