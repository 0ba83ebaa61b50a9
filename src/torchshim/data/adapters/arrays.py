"""A tensor or a NumPy array, which is a dataset of its rows.

Cases that `default_collate` treats specially, such as a tensor that needs gradients, are refused
here and so read in Python.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from torchshim._common.numpy_arrays import torch_dtype_name
from torchshim.data.columns import Column
from torchshim.data.guards import Guards
from torchshim.data.layout import Layout
from torchshim.data.refusal import NotNative
from torchshim.data.views import GEOMETRY


def describe_tensor(tensor: Any, guards: Guards) -> Layout:
    def facts() -> object:
        if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or not tensor.ndim:
            return None
        if tensor.requires_grad or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
            return None
        return tensor.shape, tensor.dtype, tensor.data_ptr(), tensor.stride()

    # The shim checks the same at each batch, where Python would be too slow.
    known = facts()
    guards.at_each_pass.append(lambda: facts() == known)
    if known is None:
        raise NotNative(
            "a tensor needs gradients, is sparse, has no rows or is of a subclass",
            "Give the dataset plain, detached tensors.",
        )
    return Layout(0, [Column((tensor,))], len(tensor))


def describe_array(array: Any, guards: Guards) -> Layout:
    if type(array) not in (np.ndarray, np.memmap) or not array.ndim:
        raise NotNative("an array has no rows or is of a subclass", "Pass np.asarray of it.")
    try:
        torch_dtype_name(array)
    except TypeError as error:
        raise NotNative(str(error), "Encode the values as numbers.") from None
    guards.equal(GEOMETRY, array)
    return Layout(0, [Column((array,))], len(array))
