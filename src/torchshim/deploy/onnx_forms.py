"""Replacements ("forms") for operators whose usual ONNX translation is wrong for some values.

An example would pass the check, and a later input would be wrong: a negative number, a large
integer, a repeated index, an empty selection or a wholly masked row. Most docstrings below say what
would go wrong without the replacement.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import opset18 as onnx
from torch import Tensor

from torchshim.deploy import float_forms, onnx_extremes, onnx_resizing

_aten = torch.ops.aten


def _is_integer(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)
    return isinstance(value, (int, torch.SymInt))


def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Tensor:
    """Integers would be divided as float32, and the quotient of floats rounded before its floor."""
    if rounding_mode is None or not isinstance(a, Tensor) or a.is_complex():
        return _aten.div(a, b, rounding_mode=rounding_mode)  # type: ignore[no-any-return]
    a, b = float_forms.as_operands(a, b)
    if not _is_integer(a):
        return a.div(b).trunc() if rounding_mode == "trunc" else float_forms.floor_divide(a, b)
    a = a - a.remainder(b) if rounding_mode == "floor" else a
    return torch.onnx.ops.symbolic("Div", [a, b], dtype=a.dtype, shape=a.shape)


def _remainder(a: Any, b: Any) -> Tensor:
    if _is_integer(a) and _is_integer(b):
        return torch.remainder(a, b)
    return float_forms.remainder(a, b)


def _floor_of_numbers(a: Any, b: Any) -> Any:
    """`//` for sizes and other symbolic integers. ONNX's `Div` rounds towards zero."""
    return onnx.Div(onnx.Sub(a, onnx.Mod(a, b)), b)


def _choice_of_numbers(flag: Any, then: Any, otherwise: Any) -> Any:
    """`torch.sym_ite`, which the exporter of torch 2.9 lacks."""
    return onnx.Where(flag, then, otherwise)


def _count(x: Tensor, dim: Any, keepdim: bool) -> Tensor:
    axes = list(range(x.dim())) if dim is None else dim
    return x.float() if axes == [] or not x.dim() else x.float().sum(axes, keepdim)


def _any(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """The usual translation takes a maximum, and so gives true for an empty tensor."""
    return (_count(x.bool(), dim, keepdim) > 0).to(
        x.dtype if x.dtype == torch.uint8 else torch.bool
    )


def _all(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    none = _count(~x.bool(), dim, keepdim) == 0
    return none.to(x.dtype if x.dtype == torch.uint8 else torch.bool)


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The mean of an empty tensor would be 0, not NaN. Only data-dependent sizes are handled."""
    axes = dim or range(x.dim())
    if not x.dim() or not any(_is_decided_by_values(x.shape[axis]) for axis in axes):
        return x.mean(dim, keepdim, dtype=dtype)
    count: Tensor = torch.ones_like(x).sum(list(axes), keepdim, dtype=dtype)
    return x.sum(list(axes), keepdim, dtype=dtype) / count


def _sum(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """ONNX Runtime sums integers as float64, which rounds past 2**53. Its `cumsum` is exact."""
    if x.dtype not in (torch.int32, torch.int64) or dtype not in (None, torch.int64) or not x.dim():
        is_total = dim is None and not keepdim
        return x.sum(dtype=dtype) if is_total else x.sum(dim, keepdim, dtype=dtype)
    axes, x = sorted(axis % x.dim() for axis in dim or range(x.dim())), x.long()
    for axis in reversed(axes):
        zero = x.new_zeros(*x.shape[:axis], 1, *x.shape[axis + 1 :])  # for an empty axis
        x = torch.cat([zero, x], axis).cumsum(axis).select(axis, -1)
        x = x.unsqueeze(axis) if keepdim else x
    return x


def _is_decided_by_values(size: Any) -> bool:
    return bool(torch.fx.experimental.symbolic_shapes.has_free_unbacked_symbols(size))


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """The usual translation keeps only the last value for a mean, and skips NaN for an extreme."""
    zeros = torch.zeros_like(x)
    if reduce != "mean":
        result = x.scatter_reduce(dim, index, source, reduce, include_self=include_self)
        if reduce not in ("amax", "amin") or not x.is_floating_point():
            return result
        has_nan = zeros.scatter_add(dim, index, source.isnan().to(x.dtype)) > 0
        return torch.where(has_nan | x.isnan() if include_self else has_nan, math.nan, result)
    counts = zeros.scatter_add(dim, index, torch.ones_like(source))
    sums = (x if include_self else zeros).scatter_add(dim, index, source)
    divisors = counts + 1 if include_self else counts.clamp(min=1)
    means = _divide(sums, divisors, rounding_mode="floor" if _is_integer(x) else None)
    return torch.where(counts > 0, means, x)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Any = None, *args: Any, **kw: Any
) -> Any:
    """Torch gives zeros for a query that may attend to nothing."""
    result = _aten.scaled_dot_product_attention(q, k, v, attn_mask, *args, **kw)
    if attn_mask is None:
        return result
    seen = attn_mask if attn_mask.dtype == torch.bool else attn_mask != -math.inf
    return torch.where(_any(seen, [-1], keepdim=True), result, 0.0)


def _log1p(x: Tensor) -> Tensor:
    """The ratio corrects for the rounding of `1 + x`."""
    rounded = 1 + x
    corrected = rounded.log() * (x / (rounded - 1))
    return torch.where((rounded == 1) | (x == math.inf), x, corrected)


def _sigmoid(x: Tensor) -> Tensor:
    """ONNX Runtime's own is 0 below about -17, where its logarithm would be infinite."""
    if not x.is_floating_point():
        return x.sigmoid()
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (1 + (-wide).exp()).reciprocal().to(x.dtype)


def _sign(x: Tensor) -> Tensor:
    """In torch the sign of NaN is 0."""
    return torch.where(x.isnan(), 0.0, x.sign()) if x.is_floating_point() else x.sign()


def _log_sigmoid(x: Tensor) -> Tensor:
    return x.clamp(max=0) - _log1p((-x.abs()).exp())


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    gap = torch.where(a == b, 0.0, (a - b).abs())  # Two equal infinities have no difference.
    return torch.maximum(a, b) + _log1p((-gap).exp())


def _logaddexp2(a: Tensor, b: Tensor) -> Tensor:
    return _logaddexp(a * math.log(2), b * math.log(2)) / math.log(2)


def _cross_entropy_with_logits(
    x: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Tensor:
    factor = 1 if pos_weight is None else (pos_weight - 1) * target + 1
    loss: Tensor = (1 - target) * x - factor * _log_sigmoid(x)
    loss = loss if weight is None else loss * weight
    return [loss, loss.mean(), loss.sum()][reduction]


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """The angle of a negative real number would be minus pi."""
    return torch.where((y == 0) & (x < 0) & (1 / y > 0), math.pi, torch.atan2(y, x))


def _angle(x: Tensor) -> Tensor:
    return _atan2(*torch.view_as_real(x).flip(-1).unbind(-1)) if x.is_complex() else x.angle()


def _copy_into(target: Tensor, source: Any, *_: Any) -> Tensor:
    """A copy into a slice would not broadcast its source."""
    return target.copy_(source.expand_as(target) if isinstance(source, Tensor) else source)


def _embedding(weight: Tensor, indices: Tensor, *_: Any, **__: Any) -> Tensor:
    """ONNX would count a negative index from the end, where torch raises."""
    return torch.embedding(weight, torch.where(indices < 0, weight.shape[0], indices))


FORMS: dict[Any, Callable[..., Any]] = {
    _aten.div.Tensor_mode: _divide,
    _aten.div.Scalar_mode: _divide,
    _aten.floor_divide.default: functools.partial(_divide, rounding_mode="floor"),
    _aten.floor_divide.Scalar: functools.partial(_divide, rounding_mode="floor"),
    _aten.remainder.Tensor: _remainder,
    _aten.remainder.Scalar: _remainder,
    _aten.remainder.Scalar_Tensor: _remainder,
    **dict.fromkeys([_aten.any.default, _aten.any.dim, _aten.any.dims], _any),
    **dict.fromkeys([_aten.all.default, _aten.all.dim, _aten.all.dims], _all),
    _aten.mean.default: _mean,
    _aten.mean.dim: _mean,
    _aten.sum.default: _sum,
    _aten.sum.dim_IntList: _sum,
    _aten.scatter_reduce.two: _scatter_reduce,
    _aten.scaled_dot_product_attention.default: _attention,
    _aten.log1p.default: _log1p,
    _aten.expm1.default: float_forms.expm1,
    _aten.sigmoid.default: _sigmoid,
    _aten.sign.default: _sign,
    _aten.log_sigmoid.default: _log_sigmoid,
    _aten.logaddexp.default: _logaddexp,
    _aten.logaddexp2.default: _logaddexp2,
    _aten.binary_cross_entropy_with_logits.default: _cross_entropy_with_logits,
    _aten.atan2.default: _atan2,
    _aten.angle.default: _angle,
    _aten.copy_.default: _copy_into,
    _aten.fill_.Tensor: _copy_into,
    _aten.embedding.default: _embedding,
    **onnx_resizing.FORMS,
    **onnx_extremes.FORMS,  # These come last, as they wrap the adaptive max pools.
}
"""The replacement for each operator and its in-place variant. It takes the same arguments."""

TRANSLATIONS: dict[Any, Any] = {
    operator.floordiv: _floor_of_numbers,
    torch.sym_ite: _choice_of_numbers,
}
"""Translations to ONNX nodes that override those of torch's exporter."""
