"""Statistics of matrices of ranks by steps, which have NaN where a rank has no time."""

from __future__ import annotations

from typing import Any

import numpy as np

Matrix = np.ndarray[Any, Any]

MAX_CELLS = 50_000_000


def blank(ranks: int, steps: int) -> Matrix:
    if ranks * steps > MAX_CELLS:
        raise ValueError(
            f"{ranks:,} ranks of {steps:,} steps are more than the {MAX_CELLS:,} that can be "
            "compared: name the files of fewer ranks"
        )
    return np.full((ranks, steps), np.nan, np.float32)


def quantile(values: Matrix, share: float, axis: int = 0) -> Matrix:
    """A quantile that ignores NaN and rounds down to a value. Much faster than `nanquantile`."""
    ordered = np.sort(values, axis=axis)  # NaN comes last
    count = (~np.isnan(values)).sum(axis=axis, keepdims=True)
    places = ((count - 1).clip(0) * share).astype(np.intp)
    found: Matrix = np.take_along_axis(ordered, places, axis).squeeze(axis)
    return found


def median(values: Matrix, axis: int = 0) -> Matrix:
    return quantile(values, 0.5, axis)


def highest(values: Matrix) -> Matrix:
    found: Matrix = np.fmax.reduce(values, axis=0)
    return found


def lowest(values: Matrix) -> Matrix:
    found: Matrix = np.fmin.reduce(values, axis=0)
    return found


def fastest(values: Matrix) -> Matrix:
    """A fast rank's time at each step, so that even a slow majority stands out."""
    return quantile(values, 1 / 32)


def mean(values: Matrix, weights: Matrix) -> Matrix:
    """The weighted mean over the steps, or NaN for a rank without any."""
    known = np.where(np.isnan(values), np.float32(0), weights.astype(np.float32))
    totals = np.nansum(values * known, axis=-1, dtype=np.float64)
    with np.errstate(invalid="ignore"):
        found: Matrix = totals / known.sum(axis=-1, dtype=np.float64)
    return found
