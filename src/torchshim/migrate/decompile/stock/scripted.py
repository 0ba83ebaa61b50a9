"""Reads a scripted layer's settings from its attributes, and proves them by running it."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from torchshim.migrate.decompile.ir import Function, Instance, Layer, Var
from torchshim.migrate.decompile.stock.comparing import (
    RAISED,
    Twins,
    are_close,
    fresh,
    outcome,
    plain_session,
)
from torchshim.migrate.decompile.stock.constructors import (
    Settings,
    build,
    parameters,
    settings_from_state,
    spatial_rank,
)
from torchshim.migrate.decompile.stock.guard import own_code, unexpected_operators, vocabulary
from torchshim.migrate.decompile.stock.probes import Draw, Probe, probes
from torchshim.migrate.decompile.stock.terms import is_literal, require

Layers = Mapping[Instance, Layer]


def attributes(instance: Instance) -> dict[str, Any]:
    members = instance.cls.members
    plain = {k: value for k, value in instance.fields.items() if members[k].role == "attribute"}
    return instance.cls.constants | plain


def _settings_below(instance: Instance, path: str, layers: Layers) -> tuple[Layer, Settings]:
    for name in path.split("."):
        require(name in instance.children)
        instance = instance.children[name]
    require(instance in layers)
    layer = layers[instance]
    return layer, {**parameters(layer.name), **layer.arguments}


def _transformer_layer(instance: Instance, layers: Layers) -> Iterator[Settings]:
    attention, linear, dropout, norm = (
        _settings_below(instance, name, layers)[1]
        for name in ("self_attn", "linear1", "dropout", "norm1")
    )
    settings = {
        "d_model": attention.get("embed_dim"),
        "nhead": attention.get("num_heads"),
        "batch_first": attention.get("batch_first"),
        "dim_feedforward": linear.get("out_features"),
        "bias": linear.get("bias"),
        "dropout": dropout.get("p"),
        "layer_norm_eps": norm.get("eps"),
    }
    if "activation" in instance.children:
        yield settings | {"activation": _settings_below(instance, "activation", layers)[0]}
    else:
        # A function is compiled into the code, and leaves no attribute.
        yield from (settings, settings | {"activation": "gelu"})


def _stack(name: str, instance: Instance, layers: Layers) -> Settings:
    key = "encoder_layer" if name == "TransformerEncoder" else "decoder_layer"
    settings: Settings = {key: _settings_below(instance, "layers.0", layers)[0]}
    settings["num_layers"] = len(instance.children["layers"].children)
    if "norm" in instance.children:
        settings["norm"] = _settings_below(instance, "norm", layers)[0]
    return settings


def _transformer(instance: Instance, layers: Layers) -> Iterator[Settings]:
    encoder, encoding = _settings_below(instance, "encoder", layers)
    decoder, decoding = _settings_below(instance, "decoder", layers)
    if "encoder_layer" in encoding and "decoder_layer" in decoding:
        depths = {
            "num_encoder_layers": encoding["num_layers"],
            "num_decoder_layers": decoding["num_layers"],
        }
        yield encoding["encoder_layer"].arguments | depths
    yield {"custom_encoder": encoder, "custom_decoder": decoder}


def _attention(instance: Instance) -> Settings:
    known, fields = attributes(instance), instance.fields
    widths = {k: None for k in ("kdim", "vdim") if known.get(k) == known.get("embed_dim")}
    biases = {"bias": "in_proj_bias", "add_bias_kv": "bias_k"}
    return widths | {key: fields.get(name) is not None for key, name in biases.items()}


def candidates(name: str, instance: Instance, layers: Layers) -> Iterator[Settings]:
    """The settings that the module may have been built with. `layers` has its children."""
    known = {
        key: value
        for key, value in attributes(instance).items()
        if key in parameters(name) and key != "bias" and is_literal(value)
    }
    settings = settings_from_state(name, instance) | known
    # A script leaves out the rescaling of embeddings.
    require(settings.get("max_norm") is None)
    if name in ("TransformerEncoderLayer", "TransformerDecoderLayer"):
        yield from (settings | each for each in _transformer_layer(instance, layers))
    elif name in ("TransformerEncoder", "TransformerDecoder"):
        yield settings | _stack(name, instance, layers)
    elif name == "Transformer":
        yield from (known | each for each in _transformer(instance, layers))
    elif name == "MultiheadAttention":
        yield settings | _attention(instance)
    else:
        yield settings


def _parameters(method: Function, stock: nn.Module) -> dict[str, Var]:
    """The method's parameters by the stock names. An older torch had fewer optional ones."""
    names = inspect.signature(stock.forward).parameters
    return dict(zip(names, method.body.inputs[1:], strict=False))


def _overload(methods: list[Function], stock: nn.Module, probe: Probe) -> Function | None:
    """The method that takes the probe, which may hold a packed sequence."""
    is_packed = isinstance(next(iter(probe.values())), tuple)
    for method in methods:
        takes_packed = method.body.inputs[1].type.kind == "Tuple"
        if takes_packed == is_packed and probe.keys() <= _parameters(method, stock).keys():
            return method
    return None


def _gradients(result: torch.Tensor, module: nn.Module) -> Any:
    return torch.autograd.grad(result.square().sum(), list(module.parameters()), allow_unused=True)


def _may_refuse(stock: nn.Module, probe: Probe) -> bool:
    """Whether torch's own class, once scripted, may refuse a probe that it takes in Python.

    Older versions took no input without a batch, and a script's fused attention fails at times.
    """
    if any(isinstance(each, nn.MultiheadAttention) for each in stock.modules()):
        batched = 3
        if not stock.training and not torch.is_grad_enabled():
            return True
    elif isinstance(stock, (nn.RNNBase, nn.RNNCellBase)):
        batched = 2 + isinstance(stock, nn.RNNBase)
    else:
        batched = rank + 2 if (rank := spatial_rank(type(stock).__name__)) else 0
    first = next(iter(probe.values()))
    return isinstance(first, torch.Tensor) and first.dim() < batched


def _both_return(twins: Twins, method: Function, probe: Probe) -> bool:
    """Raises `Mismatch` unless both do the same with it. They may both refuse it."""
    given, stock_given = fresh(probe), fresh(probe)
    declared = _parameters(method, twins.stock).items()
    values = [given.get(name, method.defaults.get(var.hint)) for name, var in declared]
    result = twins.run_archived(method.name, values)
    stock_result = outcome(lambda: twins.stock(**stock_given))
    if result is RAISED or stock_result is RAISED:
        require(result is stock_result or (result is RAISED and _may_refuse(twins.stock, probe)))
        return False
    require(are_close(result, stock_result) and twins.have_equal_buffers())
    require(are_close(list(given.values()), list(stock_given.values())))
    if torch.is_grad_enabled() and isinstance(twins.stock, nn.Embedding):
        # Most of its settings show only here.
        require(are_close(_gradients(result, twins.stock), _gradients(stock_result, twins.stock)))
    return True


def _require_same_parameters(method: Function, stock: nn.Module) -> None:
    own = _parameters(method, stock)
    require(0 < len(own) == len(method.body.inputs) - 1)
    for name, each in inspect.signature(stock.forward).parameters.items():
        if name in own:
            require(method.defaults.get(own[name].hint, each.empty) == each.default)
        else:
            require(each.default is not each.empty)


def prove_by_probes(layer: Layer, instance: Instance, methods: list[Function]) -> None:
    """Raises `Mismatch` unless the methods do what the layer's `forward` does."""
    name, stock = layer.name, build(layer)

    for method in methods:
        _require_same_parameters(method, stock)
    require(not unexpected_operators(name, instance.cls, methods, stock))
    inputs = (var for op in own_code(instance.cls, methods) for var in op.inputs)
    reads_mode = any(var.path == ("training",) for var in inputs) or "training" in vocabulary(name)
    modes = (False, True) if reads_mode or instance.children else (False,)
    draw = Draw()
    with plain_session(), contextlib.closing(Twins(instance, stock, draw)) as twins:
        given = [(probe, _overload(methods, stock, probe)) for probe in probes(stock, draw)]
        for training in modes:
            twins.train(training)
            proven = set()
            for index, (probe, overload) in enumerate(given):
                with torch.set_grad_enabled(index == 0):
                    if overload is not None and _both_return(twins, overload, probe):
                        proven.add(overload)
            require(len(proven) == len(methods))
