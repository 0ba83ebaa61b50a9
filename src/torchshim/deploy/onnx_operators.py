"""Replays an exported program's graph, using operators that keep their meaning in ONNX.

ONNX has no assertions, and torch's exporter drops them. But an index out of range is an error, so
each assertion becomes a `Gather` that fails if it is false, and an output depends on that node.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from torchshim.deploy import onnx_forms, onnx_recurrent, onnx_stft, torch_internals
from torchshim.deploy.input_rules import InputRules
from torchshim.migrate.export.numbers import as_tensor
from torchshim.migrate.export.refusal import refusal

MESSAGE = "torchshim.message"
"""The metadata key that holds the message of an assertion's node."""

_aten, _higher = torch.ops.aten, torch.ops.higher_order
_ON_TENSORS: dict[Any, Callable[..., torch.Tensor]] = {
    torch.sym_not: torch.logical_not,
    **{each: each for each in (operator.eq, operator.ne, operator.and_, operator.or_)},
    **{each: each for each in (operator.lt, operator.le, operator.gt, operator.ge)},
    **{each: each for each in (operator.add, operator.sub, operator.mul, operator.mod)},
}
_CONVOLUTIONS = (_aten.conv1d.default, _aten.conv2d.default, _aten.conv3d.default)
_PRODUCTS = (_aten.prod.default, _aten.prod.dim_int)


def _size(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    """Reads a size with ONNX's `Shape`, so that torch cannot drop checks that it assumes true."""
    return torch.onnx.ops.symbolic("Shape", [tensor], dtype=torch.int64, shape=[tensor.dim()])[axis]


class Assertions:
    """Collects assertions in `one`, a tensor of value 1 whose computation fails if any is false."""

    def __init__(self) -> None:
        self.one: torch.Tensor | None = None

    def include(self, one: torch.Tensor) -> None:
        self.one = one if self.one is None else self.one * one

    def require(self, flag: torch.Tensor, message: str = "an assertion failed") -> None:
        ones = torch.ones(1, dtype=torch.int64, device=flag.device)
        index = flag.reshape(()).logical_not().long()
        self.include(
            torch.onnx.ops.symbolic(
                "Gather",
                [ones, index],
                dtype=ones.dtype,
                shape=(),
                metadata_props={MESSAGE: message},
            )
        )

    def require_rules(self, rules: InputRules, inputs: list[torch.Tensor]) -> None:
        sizes = {symbol: _size(inputs[i], axis) for symbol, (i, axis) in rules.axes.items()}
        for expression, message in rules.conditions:
            self.require(torch_internals.computed(expression, sizes), message)

    def guarding(self, output: torch.Tensor) -> torch.Tensor:
        if self.one is None:
            return output
        one = self.one.to(output.dtype)
        return output & one if output.dtype == torch.bool else output * one


def _may_fail(node: Node) -> bool:
    """Whether the node is an assertion on numbers, other than the trivial `size >= 0`."""
    if node.target != torch_internals.NUMBER_ASSERTION or not isinstance(node.args[0], Node):
        return False
    match node.args[0].target, node.args[0].args:
        case operator.ge, (Node(target=_aten.sym_size.int), 0):
            return False
    return True


def _asserts(value: object) -> bool:
    graphs = value.modules() if isinstance(value, GraphModule) else ()
    nodes = (node for each in graphs if isinstance(each, GraphModule) for node in each.graph.nodes)
    return any(
        node.target in torch_internals.TENSOR_ASSERTIONS or _may_fail(node) for node in nodes
    )


def _is_widened(node: Node) -> bool:
    """Whether a convolution is float64 only between two casts, as a quantized one is."""

    def dtype(each: Any) -> Any:
        return getattr(each.meta.get("val"), "dtype", None)

    sources = [each.args[0] for each in node.all_input_nodes if each.target == _aten.to.dtype]
    results = [each for each in node.users if dtype(each) is not None]
    return (
        dtype(node) == torch.float64
        and len(sources) == len(node.all_input_nodes)
        and all(each.target == _aten.to.dtype for each in results)
        and all(dtype(each) != torch.float64 for each in [*sources, *results])
    )


def _is_silu(node: Node) -> bool:
    """Whether the node is the sigmoid in `x * x.sigmoid()`, which ONNX Runtime fuses."""
    return node.target == _aten.sigmoid.default and all(
        each.target == _aten.mul.Tensor and {*each.args} == {node, node.args[0]}
        for each in node.users
    )


class OnnxInterpreter(Interpreter):
    def __init__(self, module: GraphModule, assertions: Assertions) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback, self._assertions = False, assertions

    def _side(self, module: GraphModule) -> Callable[..., tuple[Any, ...]]:
        def run(*operands: Any) -> tuple[Any, ...]:
            inner = Assertions()
            outputs = OnnxInterpreter(module, inner).run(*operands)
            one = torch.ones((), dtype=torch.int64) if inner.one is None else inner.one.cpu()
            return (*outputs, one)

        return run

    def _as_tensor(self, number: Any) -> torch.Tensor:
        """Recomputes a symbolic number with tensor operators, from its source tensors."""
        if not isinstance(number, Node):
            return as_tensor(number)
        if number.target == _aten.sym_size.int:
            return _size(*self.fetch_args_kwargs_from_env(number)[0])
        if number.target in torch_internals.ITEMS:
            source: torch.Tensor = self.fetch_args_kwargs_from_env(number)[0][0]
            return source.reshape(()).to(as_tensor(self.env[number]).dtype)
        if function := _ON_TENSORS.get(number.target):
            return function(*map(self._as_tensor, number.args))
        return as_tensor(self.env[number])

    def run_node(self, n: Node) -> Any:
        if _may_fail(n):
            self._assertions.require(self._as_tensor(n.args[0]), str(n.args[1]))
        if n.target in _CONVOLUTIONS and _is_widened(n):
            # ONNX Runtime has no float64 convolution.
            (x, weight, *options), kwargs = self.fetch_args_kwargs_from_env(n)
            return n.target(x.float(), weight.float(), *options, **kwargs).double()
        if _is_silu(n):  # The precise sigmoid is slower, and changes this product very little.
            return self.fetch_args_kwargs_from_env(n)[0][0].sigmoid()
        result = super().run_node(n)
        if n.target in _PRODUCTS and result.dtype == torch.int64:
            # ONNX Runtime multiplies integers as float64.
            is_too_large = result.double().abs() >= 2.0**53
            self._assertions.require(
                is_too_large.float().sum() == 0, "prod() of integers is inexact from 2**53 on"
            )
        return result

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target in torch_internals.TENSOR_ASSERTIONS:
            return self._assertions.require(*args)
        if form := onnx_forms.FORMS.get(target):
            return form(*args, **kwargs)
        if form := onnx_forms.FORMS.get(torch_internals.out_of_place(target)):
            return args[0].copy_(form(*args, **kwargs))
        if target in onnx_recurrent.KINDS:
            return onnx_recurrent.recurrent(target, *args)
        if target in onnx_stft.OPERATORS:
            options = torch_internals.named_arguments(target, args, kwargs)
            if onnx_stft.needs_convolution(x := options.pop("self"), **options):
                return onnx_stft.stft(x, **options)
        if target is _higher.wrap_with_set_grad_enabled:
            return OnnxInterpreter(args[1], self._assertions).run(*args[2:])
        if not any(map(_asserts, args)):
            return super().call_function(target, args, kwargs)
        if target is not _higher.cond:
            raise refusal(f"ONNX would lose an assertion inside {target}")
        flag, then, otherwise, operands = args
        *outputs, one = target(flag, self._side(then), self._side(otherwise), operands)
        self._assertions.include(one)
        return tuple(outputs)
