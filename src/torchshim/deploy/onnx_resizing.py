"""Replacements for adaptive pooling and nearest upsampling that hold at any input size."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchshim.migrate.export.numbers import as_tensor

_aten = torch.ops.aten


def _is_fixed(sizes: Sequence[Any]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _windows(x: Tensor, axis: int, count: Any) -> Tensor:
    """A [length, count] mask of which positions on the axis lie in which adaptive window."""
    length = x.shape[axis]
    places = torch.arange(length, device=x.device)[:, None] * count
    starts = torch.arange(count, device=x.device) * length
    inside: Tensor = (places + count > starts) & (places < starts + length)
    return inside


def _adaptive_average(original: Any, x: Tensor, sizes: Sequence[Any]) -> Any:
    """ONNX pools have a fixed window size, so this multiplies each axis by an averaging matrix."""
    if _is_fixed(x.shape[-len(sizes) :]) or list(sizes) == [1] * len(sizes):
        return original(x, sizes)
    for axis, size in enumerate(sizes, -len(sizes)):
        weights = _windows(x, axis, size).to(x.dtype)
        x = (x.transpose(axis, -1) @ (weights / weights.sum(0))).transpose(axis, -1)
    return x


def _adaptive_maximum(original: Any, x: Tensor, sizes: Sequence[Any]) -> Any:
    """Torch's exporter would keep the example's window. Gives the values and their indices."""
    lengths = x.shape[-len(sizes) :]
    if _is_fixed(lengths):
        if torch.__version__ < "2.13" and _is_fixed(sizes) and all(sizes):
            # Newer exporters turn equal windows into a plain pool themselves.
            windows, rests = zip(*map(divmod, lengths, sizes), strict=True)
            if not any(rests):
                return getattr(_aten, f"max_pool{len(sizes)}d_with_indices")(x, windows)
        return original(x, sizes)
    indices = torch.arange(math.prod(lengths), device=x.device).view(lengths).expand_as(x)
    # The last axis goes first, so that of equal values the first in memory wins, as in torch.
    for axis, size in zip(range(-1, -len(sizes) - 1, -1), reversed(sizes), strict=True):
        spread = torch.where(_windows(x, axis, size), x.transpose(axis, -1)[..., None], -math.inf)
        x, chosen = (each.transpose(axis, -1) for each in spread.max(-2))
        indices = indices.gather(axis, chosen)
    return x, indices


def _nearest(original: Any, x: Tensor, sizes: Any, factors: Any, *, offset: float) -> Any:
    """ONNX divides by a scale where torch multiplies, and so may round to the other neighbor."""
    result, lengths = original(x, sizes, factors), x.shape[2:]
    if factors is None and _is_fixed([*lengths, *sizes]):
        factors = [size / length for size, length in zip(sizes, lengths, strict=True)]
    if factors is not None and all(each in (1, 2, 4, 8, 16, 32) for each in factors):
        return result
    dtype = torch.promote_types(x.dtype, torch.float32)
    for axis, (length, size) in enumerate(zip(lengths, result.shape[2:], strict=True), 2):
        if sizes is None:
            step = as_tensor(1 / factors[axis - 2]).to(dtype)
        else:
            step = as_tensor(length).to(dtype) / as_tensor(size).to(dtype)
        places = (torch.arange(size, device=x.device).to(dtype) + offset) * step
        x = x.index_select(axis, places.long().clamp(max=length - 1))
    return x


def _forms(name: str, overload: str, form: Any, **options: Any) -> dict[Any, Callable[..., Any]]:
    originals = (getattr(getattr(_aten, f"{name}{rank}d"), overload) for rank in (1, 2, 3))
    return {each: functools.partial(form, each, **options) for each in originals}


FORMS = {
    **_forms("adaptive_avg_pool", "default", _adaptive_average),
    **_forms("adaptive_max_pool", "default", _adaptive_maximum),
    **_forms("upsample_nearest", "vec", _nearest, offset=0.0),
    **_forms("_upsample_nearest_exact", "vec", _nearest, offset=0.5),
}
