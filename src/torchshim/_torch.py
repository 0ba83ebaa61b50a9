"""The one place that touches torch's private names, apart from those of `nn.Module`."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from typing import Any

from torchshim._native.arguments import wrong_type

# THPVariable_Wrap(const at::TensorBase&), which every C++ extension returns its tensors through.
_WRAP_SYMBOL = "_Z16THPVariable_WrapRKN2at10TensorBaseE"


def is_torch(value: object, class_name: str = "Tensor") -> bool:
    """Whether `value` is a `torch.<class_name>`. Never imports torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), class_name, ()))


def tensor_impl(tensor: Any) -> int:
    """The address of a torch tensor's TensorImpl."""
    address: int = tensor._cdata
    return address


@functools.cache
def torch_wrapper() -> int:
    """The address of the function that gives a native tensor its one `torch.Tensor`."""
    import torch

    path = os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_python.so")
    return ctypes.cast(getattr(ctypes.CDLL(path), _WRAP_SYMBOL), ctypes.c_void_p).value or 0


def pinned(batch: Any) -> Any:
    """A batch of any structure in pinned memory, by the rules of torch's DataLoader."""
    from torch.utils.data._utils.pin_memory import pin_memory

    return pin_memory(batch)


def ddp_maps(model: Any) -> tuple[dict[str, str], dict[str, int]]:
    """Copies of a DistributedDataParallel's two logging maps."""
    if not hasattr(getattr(model, "logger", None), "_get_ddp_logging_data"):
        raise wrong_type("the model", "a DistributedDataParallel", model)
    data = model.logger._get_ddp_logging_data()
    return data.strs_map, data.ints_map
