"""Graphviz drawings of graphs, for `Graph.to_dot`.

`ir` imports this module, so graphs, blocks and nodes are annotated as `Any` here.
"""

from __future__ import annotations

import re
from typing import Any

from torchshim._common.dot import digraph, label

_MAX_CONSTANT_LENGTH = 24
_LAYOUT = re.compile(r"(, )?(strides=\[.*?\]|requires_grad=\d|device=[\w:]+)")


class _Drawing:
    """Constants and attributes appear in the labels of the nodes that use them, to save space."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        self.edges: list[str] = []
        self.producers: dict[str, str] = {}
        self.inlined: dict[str, str] = {}

    def vertex(self, lines: list[str], inputs: list[str], outputs: list[str], style: str) -> str:
        name = f"n{len(self.statements)}"
        self.statements.append(f"{name} [label={label(*lines)}{style}];")
        self.edges += [
            f"{self.producers[used]} -> {name};" for used in inputs if used in self.producers
        ]
        self.producers.update(dict.fromkeys(outputs, name))
        return name

    def inline_text(self, node: Any, inputs: list[str]) -> str | None:
        if node.kind == "prim::Constant":
            text = repr(node.outputs[0].constant) if node.outputs else ""
            return (
                text if len(text) <= _MAX_CONSTANT_LENGTH else text[:_MAX_CONSTANT_LENGTH] + "..."
            )
        if node.kind == "prim::GetAttr" and inputs and node.outputs:
            owner = self.inlined.get(inputs[0])
            return f"{owner + '.' if owner else ''}{node.attributes.get('name')}"
        if node.kind == "prim::ListConstruct" and all(used in self.inlined for used in inputs):
            return f"[{', '.join(self.inlined[used] for used in inputs)}]"
        return None

    def block(self, block: Any) -> list[str]:
        """Draws a block, and returns the vertices of its outputs."""
        for value in block.inputs:
            lines = [f"%{value.debug_name}", _LAYOUT.sub("", value.type)]
            if any(use.user.kind != "prim::GetAttr" for use in value.uses) or not value.uses:
                self.vertex(lines, [], [value.debug_name], ", fillcolor=lightblue")
        for node in block.nodes:
            self.node(node)
        return [
            self.vertex(
                [f"output {i}", self.inlined.get(value.debug_name, f"%{value.debug_name}")],
                [value.debug_name],
                [],
                ", fillcolor=palegreen",
            )
            for i, value in enumerate(block.outputs)
        ]

    def node(self, node: Any) -> None:
        inputs = [value.debug_name for value in node.inputs]
        outputs = [value.debug_name for value in node.outputs]
        if (text := self.inline_text(node, inputs)) is not None:
            self.inlined.update(dict.fromkeys(outputs, text))
            return
        lines = [f"{node.kind} {node.attributes.get('name', '')}".strip()]
        if any(used in self.inlined for used in inputs):
            lines.append(", ".join(self.inlined.get(used, "_") for used in inputs))
        name = self.vertex(lines, inputs, outputs, "")
        for i, block in enumerate(node.blocks):
            self.statements.append(f"subgraph cluster_{name}_{i} {{")
            self.statements.append(f"label={label(f'{node.kind} block {i}')};")
            self.edges += [f"{end} -> {name} [style=dashed];" for end in self.block(block)]
            self.statements.append("}")


def graph_to_dot(graph: Any) -> str:
    drawing = _Drawing()
    drawing.block(graph)
    return digraph(drawing.statements + drawing.edges)
