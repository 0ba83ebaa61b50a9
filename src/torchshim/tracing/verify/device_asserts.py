"""Keeps made-up inputs from failing an assertion in a GPU kernel.

On the CPU, an index out of range is an error that `verify` can catch. On CUDA it is a device-side
assertion, after which every call in the process fails. So each operator that can assert runs on
the CPU first, and reaches the device only if it raised nothing there.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from torchshim._common.dispatcher import call_watching_operators
from torchshim._common.trees import leaves, map_leaves

T = TypeVar("T")

# What torch's schemas call an argument whose integers are positions or counts.
_INDEX_ARGUMENTS = {"index", "indices", "offsets", "repeats", "sorter", "target", "targets"}
# These assert on other arguments, such as probabilities.
_VALUE_CHECKS = {
    "_assert_async",
    "bernoulli",
    "binary_cross_entropy",
    "masked_scatter",
    "multinomial",
    "one_hot",
    "poisson",
}


def is_on_accelerator(tensor: torch.Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)


def uses_accelerator(tensors: Iterable[torch.Tensor]) -> bool:
    """Also true once CUDA is initialized, since the code may move CPU tensors to a GPU."""
    return torch.cuda.is_initialized() or any(map(is_on_accelerator, tensors))


def _tensors_in(value: object) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def _cpu_stand_in(value: Any, needs_floats: bool) -> Any:
    if isinstance(value, torch.Generator):
        return None
    if not isinstance(value, torch.Tensor):
        return value
    # The CPU lacks some kernels for narrow floats.
    dtype = torch.float32 if value.is_floating_point() and value.itemsize < 4 else value.dtype
    if value.is_floating_point() and value.layout == torch.strided and not needs_floats:
        return torch.empty(value.shape, dtype=dtype, device="cpu")  # avoids copying a large table
    return value.detach().to("cpu", dtype, copy=True)


def _try_on_cpu(operator: Any, schema: Any, args: Any, kwargs: dict[str, Any]) -> None:
    namespace, _, name = schema.name.partition("::")
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    indices = _tensors_in([given[key] for key in _INDEX_ARGUMENTS & given.keys()])
    checks_values = name.removesuffix("_") in _VALUE_CHECKS
    can_assert = checks_values or any(not each.is_floating_point() for each in indices)
    if namespace != "aten" or "device" in given or not can_assert:
        return
    if any(map(is_on_accelerator, _tensors_in(given))):
        args, kwargs = map_leaves(lambda leaf: _cpu_stand_in(leaf, checks_values), (args, kwargs))
        if "generator" in (each.name for each in schema.arguments if each.kwarg_only):
            kwargs["generator"] = torch.Generator()  # keeps the real run's random numbers unchanged
        with contextlib.suppress(NotImplementedError):  # only the device has this operator
            operator(*args, **kwargs)


def call_without_asserts(function: Callable[[], T]) -> T:
    """Calls `function`, in which a bad index on a device raises the error that the CPU gives."""
    result: T = call_watching_operators(_try_on_cpu, function)
    return result
