"""Explains a call that failed while the module's code names another device than its tensors'."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from torchshim._common.text import one_line
from torchshim.jit.ir import Node
from torchshim.jit.objects import Method
from torchshim.tensor import Tensor

_MOVES = {"aten::cpu": "cpu", "aten::cuda": "cuda"}


def _fixed_device(node: Node) -> str | None:
    if node.kind != "prim::Constant":
        return _MOVES.get(node.kind)
    (value,) = node.outputs
    constant = node.attributes.get("value")
    if isinstance(constant, Tensor):
        # Operators on any device take a single number from the CPU.
        return constant.device if constant.shape or constant.device != "cpu" else None
    return str(constant) if value.type == "Device" else None


def _same(fixed: torch.device, used: torch.device) -> bool:
    return fixed.type == used.type and fixed.index in (None, used.index or 0)


def _clashes(method: Method, used: set[torch.device]) -> Iterator[tuple[str, torch.device, Node]]:
    for node in method.inlined_graph.all_nodes:
        if fixed := _fixed_device(node):
            others = (each for each in used if not _same(torch.device(fixed), each))
            yield from ((fixed, other, node) for other in sorted(others, key=str))


def device_advice(method: Method, values: Iterable[object]) -> str | None:
    """`values` are the call's arguments and the module's tensors."""
    used = {value.device for value in values if isinstance(value, torch.Tensor)}
    for fixed, other, node in _clashes(method, used or {torch.device("cpu")}):
        place = node.location
        where = f" ({one_line(place.file)}, line {place.line})" if place else ""
        return (
            f"This call's tensors are on {other}, but the device {fixed} is a constant in the "
            f"model's code{where}, which does not follow the inputs or .to(). To run the model "
            "on another device, use torchshim.decompile, or Module.to_python, to get it as plain "
            "PyTorch."
        )
    return None
