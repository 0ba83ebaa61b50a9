"""What an operator may read or change, which decides whether it may be moved or dropped."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

from torchshim import _torch
from torchshim.migrate.decompile.ir import EXITS, Block, Effect, Function, Op, Program, Type, Var

_MUTABLE = {"Tensor", "List", "Dict", "Class", "Interface", "Any", "Generator"}
_ONLY_ARRANGE = {
    "prim::ListConstruct",
    "prim::TupleConstruct",
    "prim::TupleIndex",
    "prim::TupleSlice",
    "prim::TupleUnpack",
    "aten::__is__",
    "aten::__isnot__",
    "prim::dtype",
    "prim::device",
}
_READ_SHAPES = {"aten::size", "aten::dim", "aten::numel", "prim::shape"}
_RESHAPE_IN_PLACE = {
    f"aten::{name}_"
    for name in [
        "resize",
        "resize_as",
        "set",
        "as_strided",
        "squeeze",
        "unsqueeze",
        "t",
        "transpose",
        "swapaxes",
    ]
} | {"aten::swapdims_"}
_OWN_NAMESPACES = {"aten", "prim", "py", "quantized", "_quantized", "prepacked", "mkldnn", "onednn"}
_MAY_RAISE = {"aten::floordiv", "aten::remainder", "aten::Int", "aten::Float"}
# Their schemas do not say that they change anything.
_ACT = EXITS | {
    "prim::CallMethod",
    "prim::CallFunction",
    "prim::PythonOp",
    "prim::SetAttr",
    "prim::Enter",
    "prim::Exit",
    "prim::Print",
    "aten::warn",
    "aten::manual_seed",
    "aten::set_grad_enabled",
    "aten::backward",
    "aten::grad",
    "aten::retain_grad",
    "aten::save",
    "aten::_assert_async",
}
# In training, these update their running statistics.
_NORMS = {"aten::batch_norm", "aten::instance_norm", "aten::native_batch_norm"}


def is_mutable(type: Type) -> bool:
    return any(part.kind in _MUTABLE for part in type.parts())


@functools.cache
def _tags(kind: str, overload: str) -> tuple[torch.Tag, ...]:
    packet = _torch.operator_packet(kind)
    return tuple(getattr(getattr(packet, overload or "default", None), "tags", ()))


def tags_of(op: Op) -> tuple[torch.Tag, ...]:
    return _tags(op.kind, op.operator.schema.overload) if op.operator else ()


def is_custom(op: Op) -> bool:
    return op.kind.partition("::")[0] not in _OWN_NAMESPACES


def effect_of(op: Op, *, shapes_change: bool = True) -> Effect:
    """With `shapes_change=False`, reading a tensor's shape counts as no effect."""
    if op.kind == "py::expression":
        return Effect(op.attributes["effect"])
    if op.blocks:
        inner = (nested for block in op.blocks for nested in block.walk() if not nested.blocks)
        writes = any(effect_of(nested) == Effect.WRITES for nested in inner)
        return Effect.WRITES if writes else Effect.READS
    if op.kind in _ACT or op.written or is_custom(op):
        return Effect.WRITES
    if op.kind in _NORMS and not op.inputs[5].equals(False):
        return Effect.WRITES
    if op.kind in _ONLY_ARRANGE or (op.kind in _READ_SHAPES and not shapes_change):
        return Effect.NONE
    if torch.Tag.nondeterministic_seeded in tags_of(op):
        return Effect.WRITES
    if op.kind in _MAY_RAISE and not op.inputs[-1].is_constant:
        return Effect.READS
    mutable = any(is_mutable(var.type) for var in op.inputs + op.outputs)
    return Effect.READS if mutable else Effect.NONE


def shapes_change(program: Program) -> bool:
    """Whether any operator changes a tensor's shape in place, as `out=` may."""
    return any(
        op.kind in _RESHAPE_IN_PLACE or op.arguments.get("out") in op.written
        for function in program.functions
        for op in function.body.walk()
    )


def executed(program: Program, block: Block) -> Iterator[Op]:
    """The operators of a block, and of all that it may call."""
    seen: set[Function] = set()
    pending = [block]
    while pending:
        for op in pending.pop().walk():
            yield op
            fresh = [callee for callee in program.callees(op) if callee not in seen]
            seen.update(fresh)
            pending += [callee.body for callee in fresh]


def changed_containers(program: Program, block: Block) -> list[Var]:
    """The lists and dicts that a block may change."""
    written = (var for op in executed(program, block) for var in op.written)
    return [var for var in written if var.type.kind in ("List", "Dict")]
