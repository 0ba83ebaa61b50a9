"""Translates min, max, argmin and argmax, which do not depend on the order of evaluation."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from torchshim._common.numpy_arrays import Array
from torchshim.data.refusal import NotNative
from torchshim.data.translation.nodes import as_numpy, by_numpy, checked, reshaped
from torchshim.data.translation.values import Varying, derived, dtype_of, shape_of

REDUCTIONS = {"min": np.min, "max": np.max, "argmin": np.argmin, "argmax": np.argmax}


def _reduced(batch: Array, reduce: Callable[..., Array]) -> Array:
    # The exceptions are NaN and signed zeros, where the result does depend on the order.
    if batch.dtype.kind == "f" and (np.isnan(batch).any() or np.signbit(batch[batch == 0]).any()):
        raise ValueError("a row holds NaN or -0.0")
    return reduce(batch.reshape(len(batch), -1), 1)


def reduced(name: str, reduce: Callable[[Any], Any], value: Varying) -> Varying:
    example = reduce(value.example)
    is_one_number = not isinstance(example, (tuple, list)) and math.prod(shape_of(example)) == 1
    if not is_one_number or dtype_of(value.example).is_complex:
        raise NotNative(f"it takes the {name} along one axis of a row")
    node = checked(by_numpy(_reduced, as_numpy(value.node), REDUCTIONS[name]))
    return derived(example, reshaped(node, shape_of(example)), value)
