"""TorchScript for the parts of torch's Python interface that its compiler does not know.

Rewritten code calls these, so they are compiled into the archive.
"""

from typing import Any

import torch


class enable_grad:
    def __init__(self) -> None:
        self.before = False

    def __enter__(self) -> None:
        self.before = torch.is_grad_enabled()
        torch.set_grad_enabled(True)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        torch.set_grad_enabled(self.before)


def finfo(dtype: torch.dtype) -> tuple[float, float, float]:
    """The `max`, `eps` and `tiny` of `torch.finfo`."""
    if dtype == torch.float16:
        return 65504.0, 0.0009765625, 6.103515625e-05
    if dtype == torch.bfloat16:
        return 3.3895313892515355e38, 0.0078125, 1.1754943508222875e-38
    if dtype == torch.float64:
        return 1.7976931348623157e308, 2.220446049250313e-16, 2.2250738585072014e-308
    assert dtype == torch.float32, "finfo needs float16, bfloat16, float32 or float64"
    return 3.4028234663852886e38, 1.1920928955078125e-07, 1.1754943508222875e-38


def int_power(base: int, exponent: int) -> int:
    """`base ** exponent`, where the exponent is not negative."""
    result = 1
    for _ in range(exponent):
        result *= base
    return result


def signed_power(base: int, exponent: int):  # type: ignore[no-untyped-def]
    """An int or a float, as in Python. Only `item()` gives that type, which has no annotation."""
    if exponent < 0 or float(abs(base)) ** exponent >= 2.0**63:
        return torch.scalar_tensor(float(base) ** exponent, dtype=torch.float64).item()
    return torch.scalar_tensor(int_power(base, exponent), dtype=torch.int64).item()
