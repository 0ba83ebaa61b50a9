"""What an operator may read or change, which decides whether it may be moved or dropped."""

from __future__ import annotations

import functools

import torch

from torchshim._common.dispatcher import operator_packet
from torchshim.migrate.decompile import traits
from torchshim.migrate.decompile.analyses.call_graph import executed
from torchshim.migrate.decompile.ir import Block, Effect, Op, Program, Type, Var

_MUTABLE = {"Tensor", "List", "Dict", "Class", "Interface", "Any", "Generator"}
_OWN_NAMESPACES = {"aten", "prim", "py", "quantized", "_quantized", "prepacked", "mkldnn", "onednn"}


def is_mutable(type: Type) -> bool:
    return any(part.kind in _MUTABLE for part in type.parts())


@functools.cache
def _tags(kind: str, overload: str) -> tuple[torch.Tag, ...]:
    packet = operator_packet(kind)
    return tuple(getattr(getattr(packet, overload or "default", None), "tags", ()))


def tags_of(op: Op) -> tuple[torch.Tag, ...]:
    return _tags(op.kind, op.operator.schema.overload) if op.operator else ()


def is_custom(op: Op) -> bool:
    return op.kind.partition("::")[0] not in _OWN_NAMESPACES


def effect_of(op: Op, *, shapes_change: bool = True) -> Effect:
    """With `shapes_change=False`, reading a tensor's shape counts as no effect."""
    if op.blocks:
        inner = (nested for block in op.blocks for nested in block.walk() if not nested.blocks)
        writes = any(effect_of(nested) == Effect.WRITES for nested in inner)
        return Effect.WRITES if writes else Effect.READS
    if op.kind in traits.ACT or op.written or is_custom(op):
        return Effect.WRITES
    if op.kind in traits.UPDATE_STATISTICS and not op.inputs[5].equals(False):
        return Effect.WRITES
    if op.kind in traits.ONLY_ARRANGE or (op.kind in traits.READ_SHAPES and not shapes_change):
        return Effect.NONE
    if torch.Tag.nondeterministic_seeded in tags_of(op):
        return Effect.WRITES
    if op.kind in traits.MAY_RAISE and not op.inputs[-1].is_constant:
        return Effect.READS
    mutable = any(is_mutable(var.type) for var in op.inputs + op.outputs)
    return Effect.READS if mutable else Effect.NONE


def shapes_change(program: Program) -> bool:
    """Whether any operator changes a tensor's shape in place, as `out=` may."""
    return any(
        op.kind in traits.RESHAPE_IN_PLACE or op.arguments.get("out") in op.written
        for op in program.ops
    )


def changed_containers(program: Program, block: Block) -> list[Var]:
    """The lists and dicts that a block may change."""
    written = (var for op in executed(program, block) for var in op.written)
    return [var for var in written if var.type.kind in ("List", "Dict")]
