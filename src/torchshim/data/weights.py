"""The weights of an `ElasticSampler`."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from torchshim._common.numpy_arrays import Array
from torchshim._common.torch_internals import is_torch


def checked_weights(weights: Any, size: int) -> Array:
    """A copy in float64, scaled so that the largest is 1 and no sum overflows."""
    given = np.asarray(weights.detach().cpu().double() if is_torch(weights) else weights)
    if given.dtype.kind not in "biuf":
        raise TypeError(f"weights must be numbers, not {given.dtype}")
    if given.shape != (size,):
        raise ValueError(
            f"weights must hold one number for each of the {size:,} rows, not have the shape "
            f"{given.shape}. For a weight per class, pass class_weights[labels]"
        )
    values = given.astype(np.float64)
    if (wrong := np.flatnonzero(~np.isfinite(values) | (values < 0))).size:
        raise ValueError(
            f"weights must be finite and at least 0, but row {wrong[0]} has {values[wrong[0]]}"
        )
    if not values.any():
        raise ValueError("weights must not all be 0")
    scaled: Array = values / values.max()
    return scaled


def digest_of(weights: Array) -> str:
    return hashlib.sha256(weights.astype("<f8").tobytes()).hexdigest()[:16]
