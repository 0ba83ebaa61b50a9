"""Rewrites the parts of an exported program that AOTInductor would compile wrongly."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torchshim._common.text import one_line
from torchshim.deploy import float_forms, torch_internals

_aten = torch.ops.aten
_ASSERTIONS = (*torch_internals.TENSOR_ASSERTIONS, torch_internals.NUMBER_ASSERTION)
_FORMS: dict[Any, Callable[..., Tensor]] = {
    _aten.floor_divide.default: float_forms.floor_divide,
    _aten.floor_divide.Scalar: float_forms.floor_divide,
    _aten.remainder.Tensor: float_forms.remainder,
    _aten.remainder.Scalar: float_forms.remainder,
    _aten.remainder.Scalar_Tensor: float_forms.remainder,
    _aten.expm1.default: float_forms.expm1,
}


def _as_safe_text(message: str) -> str:
    """AOTInductor pastes a message into a C++ string without escaping it."""
    return one_line(message).replace('"', "'").replace("\\", "/")


def _use_float_form(node: Node) -> None:
    plain = torch_internals.out_of_place(node.target)
    is_floor = node.kwargs.get("rounding_mode") == "floor" and "out" not in node.kwargs
    form = float_forms.floor_divide if is_floor else _FORMS.get(plain or node.target)
    if form is None or not node.meta["val"].is_floating_point():
        return
    operands = node.args
    if plain is None:
        node.target = form
    else:
        with node.graph.inserting_before(node):
            node.args = operands[0], node.graph.call_function(form, operands)
        node.target = _aten.copy_.default
    node.kwargs = {}


def _lstm(x: Tensor, states: list[Tensor], *more: Any) -> tuple[Tensor, ...]:
    """Where MKLDNN does not apply, as on a GPU, torch gives the last states an extra axis."""
    output, *last = _aten.lstm.input(x, states, *more)
    return output, *(new.reshape(old.shape) for new, old in zip(last, states, strict=True))


def module_to_compile(program: torch.export.ExportedProgram) -> GraphModule:
    module = program.module(check_guards=False)
    for part in module.modules():
        if isinstance(part, GraphModule):
            for node in part.graph.nodes:
                if node.target in _ASSERTIONS:
                    node.args = tuple(
                        _as_safe_text(each) if isinstance(each, str) else each for each in node.args
                    )
                elif node.target is _aten.lstm.input:
                    node.target = _lstm
                else:
                    _use_float_form(node)
            part.recompile()
    return module
