"""Quantized operators in plain arithmetic, since a program cannot hold quantized tensors.

They round as libtorch's x86 kernels do, except for a few ties in a million, on which those kernels
also disagree with each other. Integers are kept in floats and summed in float64, which is exact. So
they never saturate, unlike the kernels on processors without VNNI.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from torchshim.migrate.export.numbers import as_tensor
from torchshim.migrate.export.refusal import Unsupported

_SMALLEST_DYNAMIC_SCALE = 6.1e-5
# These can be applied to the integers directly, and keep the scale.
_KEEP_THE_SCALE = {
    *("relu", "relu_", "max_pool1d", "max_pool2d", "clone", "contiguous"),
    *("flatten", "view", "reshape", "permute", "transpose", "squeeze", "unsqueeze"),
}
_AVERAGES = {"adaptive_avg_pool2d", "avg_pool2d"}


def _no_form(name: str) -> Unsupported:
    return Unsupported(f"torch.export has no form of {name} on a quantized tensor")


@dataclass(frozen=True, eq=False)
class Quantized:
    """Stands in for a quint8 tensor. `steps` are its integers less the zero point."""

    steps: torch.Tensor
    scale: torch.Tensor
    is_quantized = True

    def dequantize(self) -> torch.Tensor:
        return self.steps * self.scale

    def _apply(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if name == "dequantize":
            return self.dequantize()
        if name in ("size", "dim", "numel"):
            return function(self.steps, *args, **kwargs)
        if name in _KEEP_THE_SCALE or (name == "dropout" and kwargs.get("training") is False):
            return replace(self, steps=function(self.steps, *args, **kwargs))
        if name in _AVERAGES:
            return replace(self, steps=function(self.steps, *args, **kwargs).round())
        raise _no_form(name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = function.__name__.partition(".")[0]
        if not args or not isinstance(args[0], cls):
            raise _no_form(name)
        return args[0]._apply(name, function, *args[1:], **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "device"):
            return getattr(self.steps, name)
        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(method := getattr(torch.Tensor, name)):
            raise _no_form(name)
        return functools.partial(self._apply, name, method)


@dataclass(frozen=True, eq=False)
class PackedWeights:
    """What a layer had packed. `scales` has one number, or one for each output channel."""

    steps: torch.Tensor
    scales: torch.Tensor
    bias: torch.Tensor | None
    options: tuple[Any, ...]


def unpacked(native: Any) -> PackedWeights | None:
    """Unpacks symmetric int8 linear or 2-D convolution weights. Returns None for anything else."""
    kind, options = str(native), tuple[Any, ...]()
    if "quantized.LinearPackedParamsBase" in kind:
        weight, bias = native.__getstate__()[0]
    elif "quantized.Conv2dPackedParamsBase" in kind and not native.transpose():
        weight, bias = native.unpack()
        options = native.stride(), native.padding(), native.dilation(), native.groups()
    else:
        return None
    if weight.dtype != torch.qint8:
        return None
    if weight.qscheme() == torch.per_tensor_affine:
        scales, is_shifted = torch.tensor([weight.q_scale()]), weight.q_zero_point()
    else:
        scales, is_shifted = weight.q_per_channel_scales(), weight.q_per_channel_zero_points().any()
    bias = None if bias is None else bias.detach()
    steps = weight.int_repr().contiguous()  # or torch.export.save warns about their layout
    return None if is_shifted else PackedWeights(steps, scales.float(), bias, options)


def _known(weights: PackedWeights | None) -> PackedWeights:
    if weights is None:
        raise Unsupported("its packed weights are not symmetric int8 ones")
    return weights


def _rounded(steps: torch.Tensor, zero_point: Any) -> torch.Tensor:
    rounded: torch.Tensor = (steps.round() + zero_point).clamp(0, 255) - zero_point
    return rounded


def _quantize(x: torch.Tensor, scale: Any, zero_point: Any, dtype: Any = torch.quint8) -> Quantized:
    if dtype != torch.quint8:
        raise Unsupported(f"torch.export has no {dtype} tensors")
    scale = (scale if isinstance(scale, torch.Tensor) else as_tensor(scale)).float()
    return Quantized(_rounded(x * scale.reciprocal(), zero_point), scale)


def _layer(x: Quantized, packed: PackedWeights | None, scale: Any, zero_point: Any) -> Quantized:
    weights, scale = _known(packed), as_tensor(scale).float()
    function, channels = (F.conv2d, (-1, 1, 1)) if weights.options else (F.linear, (-1,))
    sums = function(x.steps.double(), weights.steps.double(), None, *weights.options).float()
    unit = (x.scale * weights.scales).view(channels)
    if weights.bias is not None:
        sums = sums + weights.bias.view(channels) / unit
    return Quantized(_rounded(sums * (unit / scale), zero_point), scale)


def _add(a: Quantized, b: Quantized, scale: Any, zero_point: Any) -> Quantized:
    return _quantize(a.dequantize() + b.dequantize(), scale, zero_point)


def _dynamic_linear(
    x: torch.Tensor, packed: PackedWeights | None, reduce_range: bool
) -> torch.Tensor:
    weights = _known(packed)
    low, high = x.min().clamp(max=0).double(), x.max().clamp(min=0).double()
    step = (high - low) / (127 if reduce_range else 255)
    zero_point = (-low / step).nan_to_num().round().float()
    given = _quantize(x, step.clamp(min=_SMALLEST_DYNAMIC_SCALE), zero_point)
    sums = F.linear(given.steps.double(), weights.steps.double()).float()
    result = sums * (given.scale * weights.scales)
    return result if weights.bias is None else result + weights.bias


def _then_relu(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*args).relu()


OPERATORS: dict[str, Callable[..., Any]] = {
    "aten::quantize_per_tensor": _quantize,
    "quantized::add": _add,
    "quantized::add_relu": _then_relu(_add),
    "quantized::conv2d.new": _layer,
    "quantized::conv2d_relu.new": _then_relu(_layer),
    "quantized::linear": _layer,
    "quantized::linear_relu": _then_relu(_layer),
    "quantized::linear_dynamic": _dynamic_linear,
    "quantized::linear_relu_dynamic": _then_relu(_dynamic_linear),
}
"""The replacement for each quantized operator, by the name of its overload."""
