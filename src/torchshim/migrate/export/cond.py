"""`torch.cond` over plain functions, which Dynamo need not be able to follow."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torchshim import _torch

Side = Callable[[], tuple[torch.Tensor, ...]]


def _inputs(side: fx.GraphModule, outside: list[Any]) -> dict[fx.Node, Any]:
    """A graph's placeholders and tensor constants, with the values that they stand for."""
    graph = side.graph
    found = dict(zip(graph.find_nodes(op="placeholder"), outside, strict=True))
    for node in graph.nodes:
        if node.op == "get_attr":
            value = operator.attrgetter(node.target)(side)
            found |= {node: value} if isinstance(value, torch.Tensor) else {}
    return found


def _over(side: fx.GraphModule, inputs: dict[fx.Node, Any], operands: list[Any]) -> fx.GraphModule:
    """The same graph, taking exactly these operands."""
    graph = fx.Graph()
    taken = {id(each): graph.placeholder(f"operand{n}") for n, each in enumerate(operands)}
    given: dict[fx.Node, Any] = {node: taken.get(id(value)) for node, value in inputs.items()}
    graph.output(graph.graph_copy(side.graph, given))
    return fx.GraphModule(side, graph)


def cond(flag: torch.Tensor, then: Side, otherwise: Side, outside: list[Any]) -> Any:
    """`outside` has every tensor and symbolic number that the sides may read.

    Those that they do read become operands. So do their constants: torch saves none in a branch.
    """
    sides = [_torch.traced_apart(side, outside) for side in (then, otherwise)]
    inputs = [_inputs(side, outside) for side in sides]
    read = {id(value): value for each in inputs for node, value in each.items() if node.users}
    operands = list(read.values())
    first, second = (_over(*pair, operands) for pair in zip(sides, inputs, strict=True))
    return _torch.cond_of_graphs(flag, first, second, operands)
