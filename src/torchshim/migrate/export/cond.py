"""`torch.cond` over code that has been recorded once.

Torch's own `cond` traces its sides again, which would double the time with each level of nesting.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from torchshim.migrate.export.internals import torch_graphs
from torchshim.migrate.torch_internals import memory_of


class Recording:
    """A graph of `function()`, recorded separately from the export in progress.

    `outside` must list each value with a symbolic size that it may read. Other tensors are found
    when they are used.
    """

    def __init__(self, function: Callable[[], list[torch.Tensor]], outside: list[Any]) -> None:
        self.outputs: list[torch.Tensor] = []

        def recorded() -> list[torch.Tensor]:
            self.outputs = function()
            return self.outputs

        self.module: fx.GraphModule = torch_graphs.traced_apart(recorded, outside)
        graph = self.module.graph
        inputs = dict(zip(graph.find_nodes(op="placeholder"), outside, strict=True))
        for node in graph.find_nodes(op="get_attr"):
            value = operator.attrgetter(node.target)(self.module)
            inputs |= {node: value} if isinstance(value, torch.Tensor) else {}
        self.inputs = inputs
        """The graph's placeholders and tensor constants, with the values that they stand for."""

    def reads(self) -> list[Any]:
        return [value for node, value in self.inputs.items() if node.users]

    def running_statistics(self) -> list[Any]:
        """The inputs that a norm in training mode updates, although its schema does not say so."""
        norms = torch.ops.aten.batch_norm.default, torch.ops.aten.instance_norm.default
        nodes = (node for node in self.module.graph.nodes if node.target in norms and node.args[5])
        return [self.inputs.get(each) for node in nodes for each in node.args[3:5]]


class Side:
    """One side of a cond: recordings that run in turn, and which of their outputs it gives.

    It works on copies of the operands that are `written`.
    """

    def __init__(
        self,
        recordings: Sequence[Recording],
        outputs: list[torch.Tensor],
        written: Sequence[torch.Tensor] = (),
    ) -> None:
        self.recordings, self.outputs, self._written = recordings, outputs, written

    def reads(self) -> list[Any]:
        return [value for each in self.recordings for value in each.reads()]

    def over(self, operands: list[Any]) -> fx.GraphModule:
        """Its graph, taking exactly these operands. Only the first recording may hold conds."""
        graph, nodes = fx.Graph(), {}
        for position, operand in enumerate(operands):
            nodes[id(operand)] = torch_graphs.placeholder(graph, f"operand{position}", operand)
        for tensor in self._written:
            nodes[id(tensor)] = torch_graphs.clone_node(nodes[id(tensor)])
        for each in self.recordings:
            given: dict[fx.Node, Any] = {n: nodes.get(id(v)) for n, v in each.inputs.items()}
            made: Any = graph.graph_copy(each.module.graph, given)
            nodes.update(zip(map(id, each.outputs), made, strict=True))
        graph.output(tuple(nodes[id(output)] for output in self.outputs))
        return fx.GraphModule(self.recordings[0].module, graph)


class Made(NamedTuple):
    """A cond that is in the program. `sides` has the outputs of each graph."""

    flag: torch.Tensor
    graphs: Sequence[fx.GraphModule]
    sides: Sequence[Sequence[torch.Tensor]]
    operands: list[Any]
    outputs: Sequence[torch.Tensor]


def cond(flag: torch.Tensor, then: Side, otherwise: Side) -> Made:
    """Adds the cond to the program. Everything that the sides read becomes an operand.

    That includes constant tensors, which torch cannot save inside a branch.
    """
    operands = list({id(value): value for value in then.reads() + otherwise.reads()}.values())
    graphs = then.over(operands), otherwise.over(operands)
    memories = set[int]()
    for position, operand in enumerate(operands):
        if isinstance(operand, torch.Tensor):
            # Torch lowers no cond that has two views of one tensor as operands.
            memory = memory_of(operand)
            operands[position] = operand.clone() if memory in memories else operand
            memories.add(memory)
    sides = then.outputs, otherwise.outputs
    return Made(
        flag, graphs, sides, operands, torch_graphs.cond_of_graphs(flag, graphs, sides, operands)
    )
