"""Forms of the operators that pick a largest or smallest value, which keep a NaN as torch does.

ONNX Runtime's kernels skip most NaNs, so a broken input would give a plausible result.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchshim.deploy import onnx_resizing

_aten = torch.ops.aten
_LARGEST = (
    *(_aten.max.default, _aten.max.dim, _aten.amax.default),
    *(_aten.max_pool1d.default, _aten.max_pool2d.default, _aten.max_pool3d.default),
)
_POOLS_WITH_INDICES = (
    _aten.max_pool1d_with_indices.default,
    _aten.max_pool2d_with_indices.default,
    _aten.max_pool3d_with_indices.default,
    _aten.adaptive_max_pool1d.default,
    _aten.adaptive_max_pool2d.default,
    _aten.adaptive_max_pool3d.default,
)
_SMALLEST = _aten.min.default, _aten.min.dim, _aten.amin.default
_NORMS = _aten.linalg_vector_norm.default, _aten.linalg_norm.default


def _keeping_nan(pick: Any, sign: int, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Runs `pick` a second time, on flags that mark each NaN. `sign` is 1 for max and -1 for min.

    The flags also mark -inf, because ONNX Runtime's max pool makes that value finite.
    """
    result = pick(x, *args, **kwargs)
    if not x.is_floating_point():
        return result
    flags = x.isnan().to(x.dtype)
    flags = flags - (x == -math.inf).to(x.dtype) if sign > 0 else -flags
    picked = pick(flags, *args, **kwargs)
    values, found = (result, picked) if isinstance(result, Tensor) else (result[0], picked[0])
    has_nan = found == sign
    values = torch.where(found < 0, -math.inf, values) if sign > 0 else values
    values = torch.where(has_nan, math.nan, values)
    if isinstance(result, Tensor):
        return values
    return values, torch.where(has_nan, picked[1], result[1])


def _pooled(pool: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Takes the indices from values in the same order, without NaN or the dtype's lowest value.

    ONNX Runtime 1.23 finds no index for those, and one at the start shifts a whole channel's.
    """
    values, indices = pool(x, *args, **kwargs)
    if not x.is_floating_point():
        return values, indices
    halved = torch.where(x.isnan(), 0.0, x).to(torch.promote_types(x.dtype, torch.float32)) / 2
    floor = halved.new_tensor(0.75 * torch.finfo(halved.dtype).min)
    return values, pool(torch.maximum(halved, floor), *args, **kwargs)[1]


def _position(pick: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Torch gives the position of the first NaN."""
    result = pick(x, dim, keepdim)
    if not x.is_floating_point():
        return result
    flags = x.isnan().float()
    has_nan = flags.max() if dim is None else flags.amax(dim, keepdim)
    return torch.where(has_nan.bool(), flags.argmax(dim, keepdim), result)


def _aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[Any, Any]:
    axes = list(range(x.dim())) if dim is None else [dim]
    smallest = _keeping_nan(torch.amin, -1, x, axes, keepdim)
    return smallest, _keeping_nan(torch.amax, 1, x, axes, keepdim)


def _norm(norm: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A norm of infinite order is a largest or smallest value. `args` start with the order."""
    result = norm(x, *args, **kwargs)
    if not args or args[0] not in (math.inf, -math.inf) or not x.is_floating_point():
        return result
    return torch.where(norm(x.isnan().float(), 1, *args[1:]) > 0, math.nan, result)


FORMS: dict[Any, Callable[..., Any]] = {
    **{each: functools.partial(_keeping_nan, each, 1) for each in _LARGEST},
    **{
        each: functools.partial(
            _keeping_nan, functools.partial(_pooled, onnx_resizing.FORMS.get(each, each)), 1
        )
        for each in _POOLS_WITH_INDICES
    },
    **{each: functools.partial(_keeping_nan, each, -1) for each in _SMALLEST},
    _aten.argmax.default: functools.partial(_position, torch.argmax),
    _aten.argmin.default: functools.partial(_position, torch.argmin),
    _aten.aminmax.default: _aminmax,
    **{each: functools.partial(_norm, each) for each in _NORMS},
}
