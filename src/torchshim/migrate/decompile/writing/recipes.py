"""How to build each value of a module, as a tree that can be compared with another's."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.ir import Layer

Parts = dict[str, ast.expr]
_LEAST_REPEATED = 3
_RANDOM = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Names of factors and divisors. Starting at zero, they would zero the output or give NaN.
_STARTS_AT_ONE = re.compile(r"(^|_)(weight|w|g|gain|gamma|alpha|scale|std|var|temperature)[_\d]*$")


@dataclass(frozen=True)
class Recipe:
    """How to build one value. Recipes of one `kind` differ only in the parts that `write` takes.

    `defaults` holds the parts that may be left out.
    """

    kind: Hashable
    parts: tuple[tuple[str, Recipe], ...]
    write: Callable[[Parts], ast.expr] = field(compare=False)
    defaults: dict[str, Recipe] = field(compare=False, default_factory=dict)
    is_immutable: bool = field(compare=False, default=False)
    is_tensor: bool = field(compare=False, default=False)

    def written(self) -> ast.expr:
        return self.write({label: part.written() for label, part in self.parts})


def fixed(code: ast.expr) -> Recipe:
    changeable = (ast.Call, ast.List, ast.Dict)
    is_immutable = not any(isinstance(node, changeable) for node in ast.walk(code))
    return Recipe(ast.dump(code), (), lambda _: syntax.clone(code), is_immutable=is_immutable)


def _argument(value: Any) -> Recipe:
    return stock_layer(value) if isinstance(value, Layer) else fixed(syntax.literal(value))


def stock_layer(layer: Layer, is_frozen: bool = False) -> Recipe:
    declared = inspect.signature(getattr(torch.nn, layer.name)).parameters
    plain = (bool, int, float, str, type(None))
    defaults = {
        n: _argument(p.default) for n, p in declared.items() if isinstance(p.default, plain)
    }
    positional = list(layer.arguments)[: layer.positional]

    def write(parts: Parts) -> ast.expr:
        order = [*(name for name in declared if name in parts), *parts]
        named = {name: parts[name] for name in order if name not in positional}
        cls = syntax.attribute(syntax.name("nn"), layer.name)
        call = syntax.call(cls, [parts[name] for name in positional], named)
        syntax.guessed(call, layer.guess)
        return syntax.template("_0.requires_grad_(False)", call) if is_frozen else call

    parts = tuple((name, _argument(value)) for name, value in layer.arguments.items())
    return Recipe(
        ("layer", layer.name, layer.guess, is_frozen, *positional), parts, write, defaults
    )


def _initialiser(name: str, tensor: torch.Tensor, role: str) -> tuple[str, str]:
    """The function that makes an initial tensor, and a template for what is done with that.

    The archive has lost how its source made them, so these are the usual choices.
    """
    if role == "attribute":
        return "placeholder" if tensor.numel() else "torch.empty", "_0"
    if role == "parameter" and tensor.dim() > 1 and tensor.numel() and tensor.dtype in _RANDOM:
        return "torch.empty", "nn.init.xavier_uniform_(_0)"
    return "torch.ones" if _STARTS_AT_ONE.search(name) else "torch.zeros", "_0"


def initial_tensor(name: str, tensor: torch.Tensor, role: str) -> Recipe:
    """A tensor like this one, for a layer that gets no stored weights."""
    dtype = torch.float32 if tensor.is_quantized else tensor.dtype
    options = {} if dtype == torch.float32 else {"dtype": syntax.literal(dtype)}
    function, template = _initialiser(name, tensor, role)
    if role == "parameter":
        flag = "" if tensor.requires_grad else ", requires_grad=False"
        template = f"nn.Parameter({template}{flag})"

    def write(parts: Parts) -> ast.expr:
        sizes = list(parts.values()) or [syntax.literal(())] * (role != "attribute")
        return syntax.template(template, syntax.call(syntax.template(function), sizes, options))

    labels = (
        [f"{name}_size"] if tensor.dim() == 1 else [f"{name}_size{i}" for i in range(tensor.dim())]
    )
    sizes = tuple(zip(labels, map(_argument, tensor.shape), strict=True))
    return Recipe(("tensor", dtype, function, template), sizes, write, is_tensor=True)


def layer_list(children: dict[str, Recipe]) -> Recipe:
    def write(parts: Parts) -> ast.expr:
        items = list(parts.values())
        if len(items) >= _LEAST_REPEATED and len(set(map(ast.dump, items))) == 1:
            count = syntax.literal(len(items))
            return syntax.template(
                "[_0 for _1 in range(_2)]", items[0], syntax.verbatim("_"), count
            )
        return ast.List(items, ast.Load())

    return Recipe(("list", len(children)), tuple(children.items()), write)


def container_arguments(base: str, layers: ast.expr) -> list[ast.expr]:
    """What a container's constructor takes for a list of layers."""
    if base != "Sequential":
        return [] if isinstance(layers, ast.List) and not layers.elts else [layers]
    return layers.elts if isinstance(layers, ast.List) else [ast.Starred(layers, ast.Load())]


def numbered_container(base: str, children: dict[str, Recipe]) -> Recipe:
    def write(parts: Parts) -> ast.expr:
        layers = layer_list(children).write(parts)
        return syntax.call(syntax.template(f"nn.{base}"), container_arguments(base, layers))

    return Recipe((base, len(children)), tuple(children.items()), write)


def named_container(base: str, children: dict[str, Recipe]) -> Recipe:
    def write(parts: Parts) -> ast.expr:
        table = ast.Dict([*map(syntax.literal, parts)], list(parts.values()))
        if base == "ModuleDict":
            return syntax.template("nn.ModuleDict(_0)", table)
        ordered = syntax.call(syntax.name("OrderedDict"), keywords=parts)
        return syntax.template("nn.Sequential(_0)", ordered)

    return Recipe((base, *children), tuple(children.items()), write)
