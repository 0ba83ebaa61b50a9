"""torch's private names, apart from those of `nn.Module` and those that the DDP recorder wraps."""

from __future__ import annotations

import ctypes
import functools
import os
from typing import Any

from torchshim._checks import is_from, wrong_type

# THPVariable_Wrap(const at::TensorBase&), which every C++ extension returns its tensors through.
_WRAP_SYMBOL = "_Z16THPVariable_WrapRKN2at10TensorBaseE"


def is_torch(value: object, class_name: str = "Tensor") -> bool:
    """Whether `value` is a `torch.<class_name>`. Never imports torch."""
    return is_from("torch", class_name, value)


def is_nn_module(value: object) -> bool:
    return is_from("torch.nn", "Module", value)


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


def uncompiled(model: Any) -> Any:
    """What `torch.compile` wrapped in `model`, or else `model`."""
    return getattr(model, "_orig_mod", model)


def unwrap_ddp(model: Any) -> Any:
    """The DistributedDataParallel that `model` is, compiled or not."""
    inner = uncompiled(model)
    if not hasattr(getattr(inner, "logger", None), "_get_ddp_logging_data"):
        raise wrong_type("the model", "a DistributedDataParallel", model)
    return inner


def logger_maps(logger: Any) -> tuple[dict[str, str], dict[str, int]]:
    """Copies of the two maps of a DistributedDataParallel's logger."""
    data = logger._get_ddp_logging_data()
    return data.strs_map, data.ints_map


def set_ddp_sample_rate(model: Any, steps: int) -> None:
    model._set_ddp_runtime_logging_sample_rate(steps)


def ddp_layout(model: Any) -> dict[str, Any]:
    """The parameters' names in the order of the reducer's indices, and whether forward can wait."""
    names = [
        name
        for name, parameter in model.module.named_parameters()
        if parameter.requires_grad and name not in model.parameters_to_ignore
    ]
    _, settings = logger_maps(model.logger)
    syncs = (model.modules_buffers and settings.get("broadcast_buffers")) or settings.get(
        "has_sync_bn"
    )
    return {"parameter_names": names, "syncs_buffers": bool(syncs)}


def uses_python_reducer(model: Any) -> bool:
    """Whether `optimize_ddp="python_reducer"` was in force when the DDP model was built."""
    return bool(model._use_python_reducer)
