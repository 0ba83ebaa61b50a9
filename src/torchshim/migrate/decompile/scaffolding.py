"""What `model.py` may need around the archive's own code. Each part is copied in only if used.

`support.py` holds the helpers for operators.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

SET_BY_BUILD = ...

DTYPES = (
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128, torch.bool),
    *(torch.qint8, torch.quint8, torch.qint32, torch.bfloat16, torch.quint4x2, torch.quint2x4),
    *(torch.bits1x8, torch.bits2x4, torch.bits4x2, torch.bits8, torch.bits16),
    *(torch.float8_e5m2, torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.float8_e4m3fnuz),
    *(torch.uint16, torch.uint32, torch.uint64),
)
LAYOUTS = (
    *(torch.strided, torch.sparse_coo, torch.sparse_csr, torch._mkldnn),  # type: ignore[attr-defined]
    *(torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc, torch.jagged),
)
MEMORY_FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)
QSCHEMES = (
    *(torch.per_tensor_affine, torch.per_channel_affine),
    *(torch.per_tensor_symmetric, torch.per_channel_symmetric),
    torch.per_channel_affine_float_qparams,
)


def exported(method: Any) -> Any:
    """Keeps a method that `forward` does not call, if the model is scripted again."""
    mark = getattr(getattr(torch, "jit", None), "export", None)
    return mark(method) if mark else method


def placeholder(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Stands for a tensor that has no initial value, so weights.pt must hold it."""
    tensor = torch.zeros(shape, dtype=dtype)
    vars(tensor)["is_placeholder"] = True
    return tensor


def from_code(code: Any, table: tuple[Any, ...]) -> Any:
    """The dtype, layout or other entry of `table` for TorchScript's integer code."""
    return table[code] if isinstance(code, int) and 0 <= code < len(table) else code


def to_code(value: Any, table: tuple[Any, ...]) -> Any:
    """TorchScript's integer code for a dtype, layout or other entry of `table`."""
    return table.index(value) if value in table else value


def with_fields(cls: type, fields: dict[str, Any]) -> Any:
    """An instance as it was saved, without running its constructor again."""
    instance: Any = object.__new__(cls)
    vars(instance).update(fields)
    return instance


def at_least(
    dtype: torch.dtype, change: Callable[[Tensor], Tensor], *tensors: Tensor | None
) -> Callable[[Tensor], Tensor]:
    """Wraps a cast so that it does not round `tensors` (default: all) below `dtype`."""

    def changed(old: Tensor) -> Tensor:
        new, is_kept = change(old), not tensors or any(old is each for each in tensors)
        is_wider = old.is_floating_point() and old.itemsize > dtype.itemsize
        least = dtype if is_wider else old.dtype
        is_rounded = new.itemsize < least.itemsize or new.is_complex() != least.is_complex
        return old.to(new.device, least) if is_kept and is_rounded else new

    return changed


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Applies `.to()` or the like to the tensors in a container or object."""
    if isinstance(value, (nn.Parameter, nn.Module)):
        return value
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple):
        items = [map_tensors(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, list):
        value[:] = [map_tensors(change, item) for item in value]
    elif isinstance(value, dict):
        value.update({key: map_tensors(change, item) for key, item in value.items()})
    elif type(value).__module__ == __name__ and not isinstance(value, Enum):
        map_tensors(change, vars(value))
    return value
