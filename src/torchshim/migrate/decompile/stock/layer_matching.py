"""Decides whether one module, taken alone, does what the `torch.nn` class of its name does."""

from __future__ import annotations

import contextlib
import re
from typing import Any, NamedTuple

from torch import nn

from torchshim.migrate.decompile.ir import Class, Function, Instance, Layer, Program
from torchshim.migrate.decompile.stock import scripted
from torchshim.migrate.decompile.stock.attention import match_attention, match_encoder_layer
from torchshim.migrate.decompile.stock.calls import StockCall, passing_on
from torchshim.migrate.decompile.stock.constructors import (
    CONTAINERS,
    build,
    fitting_layer,
    is_library,
    settings_from_state,
    stock_name,
)
from torchshim.migrate.decompile.stock.fingerprints import FORWARD, Fingerprints
from torchshim.migrate.decompile.stock.recurrent import match_cell, match_recurrent
from torchshim.migrate.decompile.stock.terms import Expression, Mismatch, require
from torchshim.migrate.decompile.stock.traced import match_formula, match_operator

_MATCHERS = {
    **dict.fromkeys(("LSTM", "GRU", "RNN"), match_recurrent),
    **dict.fromkeys(("LSTMCell", "GRUCell", "RNNCell"), match_cell),
    **dict.fromkeys(("Identity", "Softsign", "Tanhshrink"), match_formula),
    "MultiheadAttention": match_attention,
    "TransformerEncoderLayer": match_encoder_layer,
}
# For these layers, the weights determine every setting that affects the results.
_KNOWN_WITHOUT_CODE = re.compile(
    "Linear|Bilinear|Embedding|PReLU|Identity|Tanh|Sigmoid|Softsign|LogSigmoid|ReLU|ReLU6|SELU|"
    "SiLU|Mish|Hardswish|Hardsigmoid"
)
# They look at their input's rank in Python, which leaves nothing in a trace.
_RANK_DEPENDENT = re.compile(r"(BatchNorm|InstanceNorm|Dropout)\dd")
_UNREACHED = "never called, so known only by its name"
# An encoder layer's fingerprint covers this method of its attention.
_CALLED_BY_PARENTS = {"merge_masks"}


class Finding(NamedTuple):
    """`calls` has the methods that `forward` replaces. `training` is the mode of a trace."""

    layer: Layer
    stock: nn.Module
    calls: dict[str, StockCall]
    training: bool | None = None


def forwards(cls: Class) -> list[Function]:
    return [each for name, each in cls.methods.items() if FORWARD.fullmatch(name)]


def _configuration(module: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in vars(module).items() if not key.startswith("_")}


class _Prover:
    def __init__(self, program: Program) -> None:
        self.findings: dict[Instance, Finding] = {}
        self._visited: set[Instance] = set()
        self._fingerprints = Fingerprints()
        outermost = (op for function in program.functions for op in function.body.ops)
        self._nests = any(op.kind == "aten::_nested_tensor_from_mask" for op in outermost)

    def _matched(self, name: str, instance: Instance, methods: list[Function]) -> Finding:
        """Recognises code without branches."""
        # The fused layer takes nested tensors even with gradients, where the class refuses them.
        require(name != "TransformerEncoderLayer" or not self._nests)
        matcher = _MATCHERS.get(name, match_operator)
        matches = {each.name: matcher(name, instance, Expression(each)) for each in methods}
        first, *others = matches.values()
        require(all((m.settings, m.training) == (first.settings, first.training) for m in others))
        # Training behaviour in a module that was saved in evaluation mode may be deliberate.
        require(instance.training or not first.training)
        if first.training is not None or _RANK_DEPENDENT.fullmatch(name):
            # In a script or an author's own class, the fixed mode or missing check may be
            # deliberate.
            require(is_library(instance.cls) and not instance.cls.constants)
        layer = fitting_layer(name, instance, first.settings)._replace(guess=first.guess)
        calls = {key: match.call for key, match in matches.items()}
        stock = build(layer)
        for method in (each for each in methods if not each.is_traced):
            require(calls[method.name] == passing_on(method))
            require(scripted.has_stock_parameters(method, stock))
        return Finding(layer, stock, calls, first.training)

    def _has_stock_children(self, instance: Instance, stock: nn.Module) -> bool:
        for name, stock_child in stock.named_children():
            child = instance.children[name]
            if (own := self.findings.get(child)) is not None:
                is_same = isinstance(stock_child, type(own.stock)) and own.training is None
                if not is_same or _configuration(own.stock) != _configuration(stock_child):
                    return False
                if any(own.calls[each.name] != passing_on(each) for each in forwards(child.cls)):
                    return False
            elif child.cls.name not in CONTAINERS or forwards(child.cls):
                return False
            if not self._has_stock_children(child, stock_child):
                return False
        return True

    def _scripted(self, name: str, instance: Instance, methods: list[Function]) -> Finding:
        code = self._fingerprints.layer(instance.handle.type)
        below = (child for _, child in instance.named_modules() if child in self.findings)
        layers = {child: self.findings[child].layer for child in below}
        for settings in scripted.candidates(name, instance, layers):
            with contextlib.suppress(Mismatch):
                layer = fitting_layer(name, instance, settings)
                stock = build(layer)
                require(self._has_stock_children(instance, stock))
                scripted.require_stock_code(code, instance, methods, layer, stock)
                reached = {method for path, method in code.methods if not path}
                require(set(instance.cls.methods) <= reached | _CALLED_BY_PARENTS)
                return Finding(layer, stock, {each.name: passing_on(each) for each in methods})
        raise Mismatch

    def _prove(self, name: str, instance: Instance) -> Finding:
        cls, methods = instance.cls, forwards(instance.cls)
        if not cls.methods:
            require(_KNOWN_WITHOUT_CODE.fullmatch(name) and is_library(cls) and not cls.constants)
            layer = fitting_layer(name, instance, settings_from_state(name, instance))
            layer = layer._replace(guess="" if name == "Identity" else _UNREACHED)
            return Finding(layer, build(layer), {})
        if len(methods) == len(cls.methods):
            with contextlib.suppress(Mismatch):
                return self._matched(name, instance, methods)
        return self._scripted(name, instance, methods)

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
