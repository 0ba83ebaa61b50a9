"""Explains a call that failed because its code names another device than its arguments'."""

from __future__ import annotations

import re

from torchshim._common.text import one_line
from torchshim._common.trees import leaves
from torchshim.errors import TorchError
from torchshim.jit.ir import Graph, Node
from torchshim.tensor import Tensor, is_array

_MOVES = {"aten::cpu": "cpu", "aten::cuda": "cuda"}
_ABOUT_DEVICES = re.compile(r"\bdevice\b|\bcuda\b|NVIDIA|\) and weight type \(", re.IGNORECASE)


def is_about_devices(error: TorchError) -> bool:
    """Reads only the cause, because the lines of code before it may name a device too."""
    cause = str(error).rpartition("\nRuntimeError: ")[2]
    return bool(_ABOUT_DEVICES.search(cause)) and "out of memory" not in cause


def _fixed_device(node: Node) -> str | None:
    if node.kind != "prim::Constant":
        return _MOVES.get(node.kind)
    (value,) = node.outputs
    constant = node.attributes.get("value")
    if isinstance(constant, Tensor):
        # Operators on any device take a single number from the CPU.
        return constant.device if constant.shape or constant.device != "cpu" else None
    return str(constant) if value.type == "Device" else None


def name_the_fixed_device(error: TorchError, graph: Graph, arguments: object) -> None:
    """Adds the remedy to the error, if the graph has a device that an argument is not on."""
    used = {Tensor(leaf).device for _, leaf in leaves(arguments) if is_array(leaf)}
    for node in graph.all_nodes:
        fixed = _fixed_device(node)
        if fixed and (others := [x for x in used if fixed not in (x, x.partition(":")[0])]):
            place = node.location
            where = f" ({one_line(place.file)}, line {place.line})" if place else ""
            error.args = (
                f"{str(error).rstrip()} This call has a tensor on {min(others)}, but the device "
                f"{fixed} is a constant in the model's code{where}, which does not follow the "
                "inputs or .to(). To run the model on another device, first get it as plain "
                "PyTorch, with torchshim.decompile or Module.to_python, and then move that.",
            )
            return
