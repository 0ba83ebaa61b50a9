"""Writes the constructor call of a `torch.nn` class, and checks what that call builds."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from torchshim.migrate.decompile.ir import Class, Instance, Layer
from torchshim.migrate.decompile.stock.terms import Mismatch, require

Settings = dict[str, Any]

CONTAINERS = ("Sequential", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict")
REFUSALS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)
"""What a layer raises for arguments that it does not take."""

_RENAMED = {
    "NonDynamicallyQuantizableLinear": "Linear",
    "_LinearWithBias": "Linear",
    "NLLLoss2d": "NLLLoss",
}
# These settings can be one number if all dimensions have the same value.
_PER_DIMENSION = {"kernel_size", "stride", "padding", "output_padding", "dilation", "output_size"}
_EMPTY = inspect.Parameter.empty
_RECURRENT = {
    "input_size": _EMPTY,
    "hidden_size": _EMPTY,
    "num_layers": 1,
    "bias": True,
    "batch_first": False,
    "dropout": 0.0,
    "bidirectional": False,
}
# Their constructors are declared with *args and **kwargs.
_PARAMETERS = {
    "LSTM": {**_RECURRENT, "proj_size": 0},
    "GRU": _RECURRENT,
    "RNN": {**_RECURRENT, "nonlinearity": "tanh"},
    "Identity": {},
}


def stock_name(cls: Class) -> str | None:
    """The name of the `torch.nn` layer that a class is named after. Its code may still differ."""
    name = _RENAMED.get(cls.name, cls.name)
    found = vars(nn).get(name)
    is_layer = isinstance(found, type) and issubclass(found, nn.Module)
    is_abstract = name in ("Module", "Container", "DataParallel") or name.startswith("Lazy")
    return name if is_layer and not is_abstract and name not in CONTAINERS else None


def is_library(cls: Class) -> bool:
    """Whether it claims to come from `torch.nn`. Our tracer keeps only a class's short name."""
    is_traced = not cls.constants and all(method.is_traced for method in cls.methods.values())
    is_short = is_traced and cls.qualified_name == cls.name
    return cls.qualified_name.startswith("torch.nn.modules.") or is_short


def spatial_rank(name: str) -> int:
    """2 for "Conv2d", and 0 for a class whose name gives none."""
    return int(name[-2]) if name.endswith(("1d", "2d", "3d")) else 0


@functools.cache
def parameters(name: str) -> Mapping[str, Any]:
    """The constructor's parameters with their defaults, in order."""
    if name in _PARAMETERS:
        return _PARAMETERS[name]
    return {
        key: each.default
        for key, each in inspect.signature(getattr(nn, name)).parameters.items()
        if key not in ("device", "dtype")
        and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }


def _shortest(name: str, key: str, value: Any) -> Any:
    if isinstance(value, Layer) or not isinstance(value, (list, tuple)):
        return value
    is_uniform = len(set(value)) == 1 and value[0] is not None
    if key == "normalized_shape":
        return value[0] if len(value) == 1 else tuple(value)
    return (
        value[0]
        if is_uniform and (key in _PER_DIMENSION or name.startswith("Upsampl"))
        else tuple(value)
    )


def shortest_call(name: str, settings: Settings) -> Layer:
    defaults = dict(parameters(name))
    required = [key for key, default in defaults.items() if default is _EMPTY]
    require(set(required) <= set(settings) <= set(defaults))
    values = {key: _shortest(name, key, settings[key]) for key in defaults if key in settings}
    # These set a missing stride to the kernel's size.
    is_strided = name.startswith(("MaxPool", "AvgPool"))
    if is_strided and values.get("stride") == values.get("kernel_size"):
        values.pop("stride", None)
    arguments = {key: value for key, value in values.items() if value != defaults[key]}
    is_obvious = next(iter(arguments), None) in ("p", "negative_slope") and not name.endswith(
        ("Loss", "Distance")
    )
    return Layer(name, arguments, len(required) or int(is_obvious))


class _Uninitialised(TorchFunctionMode):
    """Skips initialisers, some of which import the whole compiler to fill a meta tensor."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "").endswith(("normal_", "uniform_")):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **(kwargs or {}))


def _construct(layer: Layer) -> nn.Module:
    arguments = {
        key: _construct(value) if isinstance(value, Layer) else value
        for key, value in layer.arguments.items()
    }
    module: nn.Module = getattr(nn, layer.name)(**arguments)
    return module


def build(layer: Layer) -> nn.Module:
    """The module on the meta device. Raises `Mismatch` if the constructor refuses the arguments."""
    with warnings.catch_warnings(), torch.device("meta"), _Uninitialised():
        warnings.simplefilter("ignore")
        try:
            return _construct(layer)
        except REFUSALS as error:
            raise Mismatch from error


def own_tensors(instance: Instance, role: str) -> dict[str, torch.Tensor]:
    """A module's own parameters or buffers, without those that are None."""
    members = instance.cls.members
    return {
        name: value
        for name, value in instance.fields.items()
        if members[name].role == role and value is not None
    }


def _has_same_state(instance: Instance, module: nn.Module) -> bool:
    """Whether both have the same parameters, buffers and children, in shape and in order."""
    stock = {
        "parameter": module.named_parameters(recurse=False),
        "buffer": module.named_buffers(recurse=False),
    }
    for role, tensors in stock.items():
        shapes = [(name, tensor.shape) for name, tensor in own_tensors(instance, role).items()]
        if shapes != [(name, tensor.shape) for name, tensor in tensors]:
            return False
    children = dict(module.named_children())
    return list(children) == list(instance.children) and all(
        _has_same_state(child, children[name]) for name, child in instance.children.items()
    )


def fitting_layer(name: str, instance: Instance, settings: Settings) -> Layer:
    """Raises `Mismatch` unless these settings build a layer that can hold the module's state."""
    layer = shortest_call(name, settings)
    require(_has_same_state(instance, build(layer)))
    return layer


def settings_from_state(name: str, instance: Instance) -> Settings:
    """What the presence and the shapes of a module's tensors say about its constructor call."""
    tensors = {**own_tensors(instance, "parameter"), **own_tensors(instance, "buffer")}
    settings: Settings = {
        "affine": "weight" in tensors,
        "elementwise_affine": "weight" in tensors,
        "track_running_stats": "running_mean" in tensors,
    }
    if "Norm" not in name or "weight" in tensors:
        settings["bias"] = any("bias" in key.split("_") for key in tensors)
    shape = next((tensors[key].shape for key in ("weight", "running_mean") if key in tensors), ())
    meanings = [
        ("out_features", "num_embeddings", "num_features", "num_channels", "num_parameters"),
        ("in_features", "in1_features", "embedding_dim"),
        ("in2_features",),
    ]
    for size, keys in zip(shape, meanings, strict=False):
        settings.update(dict.fromkeys(keys, size))
    return {key: value for key, value in settings.items() if key in parameters(name)}
