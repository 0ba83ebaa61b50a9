"""`torch.cond` over code that has been recorded once.

Torch's own `cond` traces its sides again, which would double the time with each level of nesting.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from torchshim import _torch


class Recording:
    """A graph of `function()`, apart from the export under way.

    `outside` has every value with a symbolic size that it may read. Other tensors are found by use.
    """

    def __init__(self, function: Callable[[], list[torch.Tensor]], outside: list[Any]) -> None:
        self.outputs: list[torch.Tensor] = []

        def recorded() -> list[torch.Tensor]:
            self.outputs = function()
            return self.outputs

        self.module: fx.GraphModule = _torch.traced_apart(recorded, outside)
        graph = self.module.graph
        inputs = dict(zip(graph.find_nodes(op="placeholder"), outside, strict=True))
        for node in graph.find_nodes(op="get_attr"):
            value = operator.attrgetter(node.target)(self.module)
            inputs |= {node: value} if isinstance(value, torch.Tensor) else {}
        self.inputs = inputs
        """The graph's placeholders and tensor constants, with the values that they stand for."""


class Side:
    """One side of a cond: recordings that run in turn, and which of their outputs it gives."""

    def __init__(self, recordings: Sequence[Recording], outputs: list[torch.Tensor]) -> None:
        self.recordings, self.outputs = recordings, outputs

    def reads(self) -> list[Any]:
        return [v for each in self.recordings for node, v in each.inputs.items() if node.users]

    def over(self, operands: list[Any]) -> fx.GraphModule:
        """Its graph, taking exactly these operands. Only the first recording may hold conds."""
        graph, nodes = fx.Graph(), {}
        for position, operand in enumerate(operands):
            nodes[id(operand)] = _torch.placeholder(graph, f"operand{position}", operand)
        for each in self.recordings:
            given: dict[fx.Node, Any] = {n: nodes.get(id(v)) for n, v in each.inputs.items()}
            made: Any = graph.graph_copy(each.module.graph, given)
            nodes.update(zip(map(id, each.outputs), made, strict=True))
        graph.output(tuple(nodes[id(output)] for output in self.outputs))
        return fx.GraphModule(self.recordings[0].module, graph)


def cond(flag: torch.Tensor, then: Side, otherwise: Side) -> Sequence[torch.Tensor]:
    """What the sides read become operands. So do their constants: torch saves none in a branch."""
    operands = list({id(value): value for value in then.reads() + otherwise.reads()}.values())
    graphs = then.over(operands), otherwise.over(operands)
    return _torch.cond_of_graphs(flag, graphs, (then.outputs, otherwise.outputs), operands)
