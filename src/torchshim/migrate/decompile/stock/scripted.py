"""Reads a scripted layer's settings from its attributes, and checks its code against them."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from torchshim.migrate.decompile.ir import Function, Instance, Layer
from torchshim.migrate.decompile.stock.constructors import (
    Settings,
    own_tensors,
    parameters,
    settings_from_state,
)
from torchshim.migrate.decompile.stock.fingerprints import Fingerprint, Path
from torchshim.migrate.decompile.stock.known_code import is_known
from torchshim.migrate.decompile.stock.terms import is_literal, require

_MISSING = object()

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
    elif name == "PairwiseDistance":
        yield settings | {"p": attributes(instance).get("norm")}
    else:
        yield settings


def has_stock_parameters(method: Function, stock: nn.Module) -> bool:
    """Whether its defaults match the stock `forward`, which may have gained optional parameters."""
    declared = list(inspect.signature(stock.forward).parameters.values())
    own = [method.defaults.get(var.hint, inspect.Parameter.empty) for var in method.body.inputs[1:]]
    are_optional = all(each.default is not each.empty for each in declared[len(own) :])
    return are_optional and own == [each.default for each in declared[: len(own)]]


def _described(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    """A tensor is known by the names under which its module registers it."""
    if isinstance(value, (list, tuple)):
        return [_described(each, tensors) for each in value]
    if isinstance(value, Tensor):
        return {name for name, tensor in tensors.items() if tensor is value} or _MISSING
    return "a module" if isinstance(value, (Instance, nn.Module)) else value


def _is_same(archived: Any, stock: Any) -> bool:
    """Compares two results of `_described`. A tied tensor in the archive may have more names."""
    if isinstance(archived, list) and isinstance(stock, list):
        return len(archived) == len(stock) and all(map(_is_same, archived, stock))
    if isinstance(archived, set) and isinstance(stock, set):
        return stock <= archived
    return archived is not _MISSING and bool(archived == stock)


def _has_stock_value(instance: Instance, stock: nn.Module, path: Path) -> bool:
    *home, name = path
    owner = instance
    for step in home:
        require(step in owner.children)
        owner = owner.children[step]
    twin = stock.get_submodule(".".join(home))
    tensors = own_tensors(owner, "parameter") | own_tensors(owner, "buffer")
    twins = dict([*twin.named_parameters(recurse=False), *twin.named_buffers(recurse=False)])
    archived = _described(owner.fields.get(name, _MISSING), tensors)
    return name == "training" or _is_same(
        archived, _described(getattr(twin, name, _MISSING), twins)
    )


def require_stock_code(
    code: Fingerprint, instance: Instance, methods: list[Function], layer: Layer, stock: nn.Module
) -> None:
    """Raises `Mismatch` unless torch compiles `stock` to this code, which reads the same values."""
    require(is_known(code, layer, stock))
    require(all(has_stock_parameters(method, stock) for method in methods))
    require(all(_has_stock_value(instance, stock, path) for path in code.attributes if path))
