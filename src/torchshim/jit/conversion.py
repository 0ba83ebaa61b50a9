"""The arguments of `Module.to` and `load`, parsed without importing torch."""

from __future__ import annotations

import re
from typing import Any

from torchshim._common.argument_checks import wrong_type
from torchshim._common.torch_internals import is_torch
from torchshim.tensor import DType, Tensor, is_array, is_numpy


def device_name(device: object) -> str | None:
    if device is None or isinstance(device, str):
        return device
    if isinstance(device, int) and not isinstance(device, bool):
        return f"cuda:{device}"
    if is_torch(device, "device"):
        return str(device)
    raise wrong_type("device", "a string, an index or a torch.device", device)


def _dtype_name(dtype: Any) -> DType | None:
    if is_torch(dtype, "dtype") or is_numpy(dtype, "dtype"):
        return DType(str(dtype).removeprefix("torch."))
    name = dtype.__name__ if isinstance(dtype, type) and dtype.__module__ == "numpy" else dtype
    is_name = isinstance(name, str) and re.fullmatch(r"bool|(b?float|complex|u?int)\d\w*", name)
    return DType(name) if is_name else None


def conversion_target(
    args: tuple[object, ...], device: object, dtype: object
) -> tuple[str | None, DType | None]:
    """Takes (device), (dtype), (device, dtype) or (tensor), as `nn.Module.to` does."""
    if len(args) == 1 and is_array(args[0]):
        model = Tensor(args[0])
        args = (model.device, model.dtype)
    elif len(args) == 1:
        args = (None, args[0]) if _dtype_name(args[0]) else (args[0], None)
    if args:
        if len(args) > 2 or None not in (args[0], device) or None not in (args[1], dtype):
            raise TypeError("to() takes one device and one dtype, or a tensor")
        device = args[0] if device is None else device
        dtype = args[1] if dtype is None else dtype
    if dtype is not None and _dtype_name(dtype) is None:
        raise wrong_type("dtype", "a dtype or its name", dtype)
    return device_name(device), _dtype_name(dtype)
