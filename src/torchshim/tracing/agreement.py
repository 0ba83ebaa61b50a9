"""Whether two results agree, allowing for rounding."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchshim._common.numpy_arrays import Array
from torchshim._common.trees import leaves
from torchshim.tensor import Tensor, is_array

# Two kernels may add in different orders. A dtype that is not listed gets _NARROW_TOLERANCE.
_TOLERANCES = {
    "float64": 1e-6,
    "complex128": 1e-6,
    "float32": 2e-4,
    "complex64": 2e-4,
    "float16": 1e-2,
}
_NARROW_TOLERANCE = 5e-2


def _values(tensor: Tensor) -> Array:
    try:
        return tensor.numpy()
    except TypeError:
        plain = tensor.torch().detach().cpu().to_dense()
        plain = plain.dequantize() if plain.is_quantized else plain
        return plain.double().numpy() if plain.is_floating_point() else plain.numpy()


def _array_difference(expected: Tensor, actual: Tensor, least_tolerance: float) -> str | None:
    if expected.shape != actual.shape:
        return f"has shape {list(actual.shape)} instead of {list(expected.shape)}"
    if expected.dtype != actual.dtype:
        return f"is {actual.dtype} instead of {expected.dtype}"
    if "meta" in (expected.device, actual.device):  # meta tensors have no values
        is_moved = expected.device != actual.device
        return f"is on {actual.device} instead of {expected.device}" if is_moved else None
    wanted, got = _values(expected), _values(actual)
    if wanted.dtype.kind not in "fc":
        wrong = wanted != got
    else:
        tolerance = max(least_tolerance, _TOLERANCES.get(expected.dtype, _NARROW_TOLERANCE))
        sizes = np.abs(wanted[np.isfinite(wanted)]).astype(float)
        # A sum near zero has an error in proportion to its terms, so the absolute tolerance follows
        # the typical value. Unlike the maximum, the median ignores masks such as -1e9.
        scale = max(float(np.median(sizes)), min(sizes.max(), 1.0)) if sizes.size else 0.0
        with np.errstate(all="ignore"):
            wrong = ~np.isclose(got, wanted, tolerance, tolerance * scale, equal_nan=True)
    if not wrong.any():
        return None
    first = tuple(np.argwhere(wrong)[0])
    example = f"{got[first]:.6g} instead of {wanted[first]:.6g}"
    return f"differs in {wrong.sum()} of {wrong.size} values, such as {example}"


def difference(expected: Any, actual: Any, least_tolerance: float = 0.0) -> str | None:
    """Says how `actual` differs, as a sentence about "the output"; None if it does not."""
    wanted, got = dict(leaves(expected)), dict(leaves(actual))
    if wanted.keys() != got.keys():
        if len(wanted) != len(got):
            return f"the output has {len(got)} part(s) instead of {len(wanted)}"
        return f"the output has no part {next(path for path in wanted if path not in got) or '[]'}"
    for path, want in wanted.items():
        have = got[path]
        if isinstance(want, (int, float)) and is_array(have) and have.shape == ():
            have = _values(Tensor(have)).item()  # a trace returns a size as a tensor
        if is_array(want) and is_array(have):
            problem = _array_difference(Tensor(want), Tensor(have), least_tolerance)
        elif isinstance(want, float) and isinstance(have, float):
            close = np.isclose(have, want, _TOLERANCES["float32"], equal_nan=True)
            problem = None if close else f"is {have} instead of {want}"
        elif is_array(want) or is_array(have):
            problem = f"is a {type(have).__name__} instead of a {type(want).__name__}"
        else:
            problem = None if want == have else f"is {have!r} instead of {want!r}"
        if problem:
            return f"the output{path} {problem}"
    return None
