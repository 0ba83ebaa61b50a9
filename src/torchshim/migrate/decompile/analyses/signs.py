"""What is known of a number's sign, which lets `a / b` and `math.sqrt(a)` stay plain."""

from __future__ import annotations

import enum
import math
from typing import Any

from torchshim.migrate.decompile.ir import Var

_COUNTS = ("aten::size", "aten::len", "aten::dim", "aten::numel")
_KEEP_SIGN = ("aten::Float", "aten::sqrt")
_DEPTH = 8


class Sign(enum.IntEnum):
    UNKNOWN = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2


def _sign_of_value(value: Any) -> Sign:
    if not isinstance(value, (int, float)) or not 0 <= value < math.inf:
        return Sign.UNKNOWN
    return Sign.POSITIVE if value > 0 else Sign.NOT_NEGATIVE


def is_size(var: Var) -> bool:
    """Whether it is a tensor's size, or counts something else that is in memory."""
    while part := var.made_by("aten::__getitem__", "aten::slice", "prim::ListUnpack"):
        var = part.inputs[0]
    return var.made_by(*_COUNTS) is not None


def sign(var: Var, depth: int = _DEPTH) -> Sign:
    op = var.op
    if op is None:
        return min(map(_sign_of_value, var.known_values()), default=Sign.UNKNOWN)
    if is_size(var):
        return Sign.NOT_NEGATIVE
    if depth == 0 or op.blocks or op.operator is None:
        return Sign.UNKNOWN
    signs = [sign(each, depth - 1) for each in op.inputs] or [Sign.UNKNOWN]
    if op.kind in _KEEP_SIGN or (op.kind == "aten::mul" and var.type.kind == "Int"):
        return min(signs)
    if op.kind == "prim::max":
        return max(signs)
    if op.kind == "aten::add" and min(signs) != Sign.UNKNOWN:
        return max(signs)
    # A product or quotient of positive numbers may round to zero.
    if op.kind in ("aten::mul", "aten::div", "aten::floordiv", "aten::remainder", "prim::min"):
        return min(*signs, Sign.NOT_NEGATIVE)
    return Sign.UNKNOWN


def is_nonzero(var: Var) -> bool:
    return sign(var) == Sign.POSITIVE or (
        isinstance(var.constant, (int, float)) and var.constant < 0
    )
