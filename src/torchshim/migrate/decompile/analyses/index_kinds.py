"""Infers from an index tensor's origin how a Python subscript will treat it."""

from __future__ import annotations

import torch

from torchshim.migrate.decompile import traits
from torchshim.migrate.decompile.ir import Var


def _origin(index: Var, through: frozenset[str]) -> Var:
    """Follows the index back through these operators, to the tensor that it was made from."""
    while (op := index.made_by(*through)) and op.inputs[0].type.kind == "Tensor":
        if op.kind == "aten::view" and "dtype" in op.arguments:
            break
        index = op.inputs[0]
    return index


def _item_of_where(index: Var) -> bool:
    taken = index.made_by("prim::ListUnpack", "aten::__getitem__")
    return taken is not None and taken.inputs[0].made_by("aten::where") is not None


def _stated_dtype(index: Var) -> object:
    if isinstance(index.constant, torch.Tensor):
        return index.constant.dtype
    dtype = index.op.arguments.get("dtype") if index.op else None
    return dtype.constant if dtype else None


def is_mask(index: Var, depth: int = 6) -> bool:
    """Whether it is surely a mask, which may span several dimensions and always copies."""
    origin = _origin(index, traits.KEEP_THE_DTYPE)
    if (joined := origin.made_by("aten::__and__", "aten::__or__", "aten::__xor__")) and depth:
        return all(is_mask(var, depth - 1) for var in joined.inputs)
    return origin.made_by(*traits.GIVE_BOOLS) is not None or _stated_dtype(origin) is torch.bool


def holds_positions(index: Var) -> bool:
    """Whether it is certain to hold integer positions, and not to be a mask."""
    origin = _origin(index, traits.KEEP_THE_DTYPE)
    if (pair := origin.made_by(*traits.GIVE_POSITIONS_SECOND)) is not None:
        return origin in pair.outputs[1:]
    if isinstance(dtype := _stated_dtype(origin), torch.dtype):
        return dtype in (torch.int64, torch.int32)
    # torch.arange makes no masks, whatever its dtype.
    return origin.made_by(*traits.GIVE_POSITIONS) is not None or _item_of_where(origin)


def has_dimensions(index: Var) -> bool:
    """Whether it surely has a dimension. Python treats a 0-dimensional index as an int."""
    origin = _origin(index, traits.KEEP_DIMENSIONS)
    if isinstance(origin.constant, torch.Tensor):
        return origin.constant.dim() > 0
    if listed := origin.made_by("aten::tensor", "aten::view", "aten::reshape"):
        data = listed.inputs[listed.kind != "aten::tensor"]
        return isinstance(data.constant, list) and bool(data.constant)
    return origin.made_by(*traits.GIVE_DIMENSIONS) is not None or _item_of_where(origin)
