"""Decides whether one module, taken alone, does what the `torch.nn` class of its name does."""

from __future__ import annotations

import contextlib
import re
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchshim._trees import map_leaves
from torchshim.migrate.decompile.ir import Class, Function, Instance, Layer, Program
from torchshim.migrate.decompile.stock import scripted
from torchshim.migrate.decompile.stock.attention import match_attention
from torchshim.migrate.decompile.stock.calls import StockCall, passing_on
from torchshim.migrate.decompile.stock.constructors import (
    CONTAINERS,
    build,
    fitting_layer,
    is_library,
    settings_from_state,
    stock_name,
)
from torchshim.migrate.decompile.stock.recurrent import match_cell, match_recurrent
from torchshim.migrate.decompile.stock.terms import Expression, Mismatch, require
from torchshim.migrate.decompile.stock.traced import match_operator
from torchshim.migrate.decompile.stock.uses import PassedTensors

_MATCHERS = {
    **dict.fromkeys(("LSTM", "GRU", "RNN"), match_recurrent),
    **dict.fromkeys(("LSTMCell", "GRUCell", "RNNCell"), match_cell),
    **dict.fromkeys(("MultiheadAttention", "TransformerEncoderLayer"), match_attention),
}
# A trace that never called one of these has lost none of the settings that decide its results.
_KNOWN_WITHOUT_CODE = re.compile(
    "Linear|Bilinear|Embedding|PReLU|Identity|Tanh|Sigmoid|Softsign|LogSigmoid|ReLU|ReLU6|SELU|"
    "SiLU|Mish|Hardswish|Hardsigmoid"
)
# They look at their input's rank in Python, which leaves nothing in a trace.
_RANK_DEPENDENT = re.compile(r"(BatchNorm|InstanceNorm|Dropout)\dd")


class Finding(NamedTuple):
    """`calls` has the methods that `forward` replaces. `training` is the mode of a trace."""

    layer: Layer
    stock: nn.Module
    calls: dict[str, StockCall]
    training: bool | None = None
    lost_dropout: bool = False


def forwards(cls: Class) -> list[Function]:
    """A trace numbers the calls of a module, and a script the overloads of its method."""
    return [each for name, each in cls.methods.items() if re.fullmatch(r"forward(__)?\d*", name)]


def _configuration(module: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in vars(module).items() if not key.startswith("_")}


class _Prover:
    def __init__(self, program: Program) -> None:
        self.findings: dict[Instance, Finding] = {}
        self._visited: set[Instance] = set()
        self._passed = PassedTensors(program)
        self._verdicts: dict[tuple[Class, str, str], bool] = {}
        outermost = (op for function in program.functions for op in function.body.ops)
        self._nests = any(op.kind == "aten::_nested_tensor_from_mask" for op in outermost)

    def _matched(self, name: str, instance: Instance, methods: list[Function]) -> Finding:
        """Recognises code without branches."""
        # The fused layer takes nested tensors even with gradients, where the class refuses them.
        require(name != "TransformerEncoderLayer" or not self._nests)
        matcher = _MATCHERS.get(name, match_operator)
        matches = {
            each.name: matcher(name, instance, Expression(each, self._passed.of(instance, each)))
            for each in methods
        }
        first, *others = matches.values()
        require(all((m.settings, m.training) == (first.settings, first.training) for m in others))
        if first.training is not None or _RANK_DEPENDENT.fullmatch(name):
            # In a script, or in an author's own class, it may be meant to be as it is.
            require(is_library(instance.cls) and not instance.cls.constants)
        layer = fitting_layer(name, instance, first.settings)
        calls = {key: match.call for key, match in matches.items()}
        lost_dropout = matcher is match_attention and not (first.training or instance.training)
        return Finding(layer, build(layer), calls, first.training, lost_dropout)

    def _has_stock_children(self, instance: Instance, stock: nn.Module) -> bool:
        for name, stock_child in stock.named_children():
            child = instance.children[name]
            if (own := self.findings.get(child)) is not None:
                is_same = isinstance(stock_child, type(own.stock)) and own.training is None
                if not is_same or _configuration(own.stock) != _configuration(stock_child):
                    return False
            elif child.cls.name not in CONTAINERS or forwards(child.cls):
                return False
            if not self._has_stock_children(child, stock_child):
                return False
        return True

    def _passes_probes(self, instance: Instance, layer: Layer, methods: list[Function]) -> bool:
        names = {id(value): name for name, value in instance.fields.items()}
        described = map_leaves(
            lambda value: names.get(id(value), id(value)) if isinstance(value, Tensor) else value,
            scripted.attributes(instance),
        )
        key = instance.cls, repr(layer), repr(described)
        if key not in self._verdicts:
            self._verdicts[key] = False
            with contextlib.suppress(Mismatch):
                scripted.prove_by_probes(layer, instance, methods)
                self._verdicts[key] = True
        return self._verdicts[key]

    def _probed(self, name: str, instance: Instance, methods: list[Function]) -> Finding:
        below = (child for _, child in instance.named_modules() if child in self.findings)
        layers = {child: self.findings[child].layer for child in below}
        for settings in scripted.candidates(name, instance, layers):
            with contextlib.suppress(Mismatch):
                layer = fitting_layer(name, instance, settings)
                stock = build(layer)
                require(self._has_stock_children(instance, stock))
                require(self._passes_probes(instance, layer, methods))
                return Finding(layer, stock, {each.name: passing_on(each) for each in methods})
        raise Mismatch

    def _prove(self, name: str, instance: Instance) -> Finding:
        cls, methods = instance.cls, forwards(instance.cls)
        others = (each.name for each in cls.methods.values() if each not in methods)
        require(is_library(cls) or all(hasattr(getattr(nn, name), other) for other in others))
        if not methods:
            require(_KNOWN_WITHOUT_CODE.fullmatch(name) and is_library(cls))
            layer = fitting_layer(name, instance, settings_from_state(name, instance))
            return Finding(layer, build(layer), {})
        try:
            return self._matched(name, instance, methods)
        except Mismatch:
            return self._probed(name, instance, methods)

    def visit(self, instance: Instance) -> None:
        self._visited.add(instance)
        for child in instance.children.values():
            if child not in self._visited:
                self.visit(child)
        if (name := stock_name(instance.cls)) and not instance.cls.hooks:
            with contextlib.suppress(Mismatch):
                self.findings[instance] = self._prove(name, instance)


def find_stock_layers(program: Program) -> dict[Instance, Finding]:
    prover = _Prover(program)
    prover.visit(program.root)
    return prover.findings
