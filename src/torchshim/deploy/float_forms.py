"""Replacements for three float operators that ONNX and AOTInductor would round wrongly."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def as_operands(a: Any, b: Any) -> tuple[Tensor, Tensor]:
    """Two tensors with the dtype and shape of their product. One operand may be a number."""
    product = a * b
    a, b = (
        each.to(product.dtype)
        if isinstance(each, Tensor)
        else torch.scalar_tensor(each, dtype=product.dtype, device=product.device)
        for each in (a, b)
    )
    return a.expand_as(product), b.expand_as(product)


def remainder(a: Any, b: Any) -> Tensor:
    """`a - floor(a / b) * b` would lose the digits of a large `a`."""
    a, b = as_operands(a, b)
    rest = a.fmod(b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def floor_divide(a: Any, b: Any) -> Tensor:
    """`floor(a / b)` would round the quotient first, and make `3 // 0.3` one too large."""
    a, b = as_operands(a, b)
    return torch.where(b == 0, a / b, ((a - remainder(a, b)) / b).round())


def expm1(x: Tensor) -> Tensor:
    """`exp(x) - 1` would lose the digits of a small `x`."""
    half = (x / 2).tanh()
    return torch.where(x.abs() < 0.5, 2 * half / (1 - half), x.exp() - 1)
