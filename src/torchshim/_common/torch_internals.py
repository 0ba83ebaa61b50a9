"""The private parts of torch that several tools use."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from torchshim._common.argument_checks import is_from

Function = TypeVar("Function", bound=Callable[..., Any])

# THPVariable_Wrap(const at::TensorBase&), which every C++ extension returns its tensors through.
_WRAP_SYMBOL = "_Z16THPVariable_WrapRKN2at10TensorBaseE"


def is_torch(value: object, class_name: str = "Tensor") -> bool:
    """Whether `value` is a `torch.<class_name>`. Never imports torch."""
    return is_from("torch", class_name, value)


def is_nn_module(value: object) -> bool:
    return is_from("torch.nn", "Module", value)


def is_script_object(value: object) -> bool:
    """Whether `value` is torch's Python wrapper of a TorchScript object."""
    return is_from("torch._C", "ScriptObject", value)


def is_tracing() -> bool:
    """Whether this thread records a trace, of ours or of torch's."""
    return bool(sys.modules["torch._C"]._is_tracing())


def script_error_class() -> type[Exception]:
    """What torch's Python JIT raises for a `raise` in TorchScript, if this torch has it."""
    return getattr(sys.modules.get("torch.jit"), "Error", Exception)


def tensor_impl(tensor: Any) -> int:
    """The address of a torch tensor's TensorImpl."""
    address: int = tensor._cdata
    return address


@functools.cache
def torch_wrapper() -> int:
    """The address of torch's function that returns the `torch.Tensor` for a C++ tensor."""
    import torch

    # dlsym also searches the libraries that this one links to, wherever they are installed.
    extension = ctypes.CDLL(torch._C.__file__)
    return ctypes.cast(getattr(extension, _WRAP_SYMBOL), ctypes.c_void_p).value or 0


def hidden_from_dynamo(function: Function) -> Function:
    """Makes `torch.compile` start no graph in it or its callees, without importing Dynamo."""
    frames = sys.modules["torch._C"]._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
