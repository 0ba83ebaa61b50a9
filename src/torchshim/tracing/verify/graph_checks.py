"""Checks on a trace's graph: operators in training mode, and where two traces differ."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any, NamedTuple

from torchshim.jit.ir import Graph, Node
from torchshim.jit.source import SourceLocation
from torchshim.tracing.agreement import difference
from torchshim.tracing.trace_finding import TraceFinding
from torchshim.tracing.tracing_session import TracingSession

_VARIABLE = object()


def _runs_in_training_mode(node: Node) -> bool:
    schema = node.schema
    if schema is None:
        return False
    given = {
        argument.name: value.constant if value.node.kind == "prim::Constant" else _VARIABLE
        for argument, value in zip(schema.arguments, node.inputs, strict=False)
    }
    flags = [given[name] for name in ("train", "training", "use_input_stats") if name in given]
    if not flags:
        return isinstance(rate := given.get("dropout_p"), float) and rate > 0
    # Without running statistics or a dropout rate, both modes compute the same.
    matters = (
        given.get("running_mean", _VARIABLE) is not None
        and given.get("p", given.get("dropout")) != 0
    )
    return flags[0] is True and matters


def training_mode_findings(graph: Graph) -> list[TraceFinding]:
    """One finding for each kind of operator that was traced in training mode, at its first use."""
    nodes = [node for node in graph.all_nodes if _runs_in_training_mode(node)]
    findings = []
    for kind, count in Counter(node.kind for node in nodes).items():
        source = next(node for node in nodes if node.kind == kind).location
        message = (
            f"{kind} was traced in training mode ({count} of them), and eval() on the trace "
            "cannot change that: call model.eval() before tracing"
        )
        findings.append(TraceFinding("training_mode", message, *(source[:2] if source else ())))
    return findings


class Step(NamedTuple):
    """A node, with each input as a constant or as the step that produces it."""

    kind: str
    source: SourceLocation | None
    wiring: list[tuple[int, int] | None]
    constants: list[Any]


def steps_of(graph: Graph) -> list[Step]:
    producers = {value.address: (-1, i) for i, value in enumerate(graph.inputs)}
    constants: dict[int, Any] = {}
    steps: list[Step] = []

    def add(kind: str, source: SourceLocation | None, inputs: list[int]) -> None:
        fixed = [constants[address] for address in inputs if address in constants]
        steps.append(Step(kind, source, [producers.get(address) for address in inputs], fixed))

    for node in graph.all_nodes:
        kind, outputs = node.kind, node.outputs
        if kind == "prim::Constant":
            constants[outputs[0].address] = outputs[0].constant
        else:
            producers.update({value.address: (len(steps), i) for i, value in enumerate(outputs)})
            add(kind, node.location, [value.address for value in node.inputs])
    add("return", None, [value.address for value in graph.outputs])
    return steps


def have_same_operators(first: Graph, second: Graph) -> bool:
    """Whether two graphs apply the same operators to the same values and constants."""
    ours, theirs = steps_of(first), steps_of(second)
    return len(ours) == len(theirs) and all(
        (a.kind, a.wiring) == (b.kind, b.wiring) and difference(a.constants, b.constants) is None
        for a, b in zip(ours, theirs, strict=True)
    )


class Divergence(NamedTuple):
    cause: str
    file: str | None
    line: int | None


def _size_reads(graph: Graph) -> set[tuple[str, int]]:
    sources = (node.location for node in graph.nodes if node.kind == "aten::size")
    return {source[:2] for source in sources if source}


class Recording:
    """A finished session's steps, and the lines at which a value or size was read into Python."""

    def __init__(self, session: TracingSession, raw: Graph) -> None:
        self.steps = steps_of(session.graph)
        self.warned = {
            (finding.file or "", finding.line or 0): finding.message for finding in session.findings
        }
        # The tracer is silent about range(x.size(0)), but the size is then read and never used.
        self.unused_sizes = _size_reads(raw) - _size_reads(session.graph)

    def _explanation(self, source: SourceLocation, same_step: bool, resized: bool) -> int:
        """The nearest line, at or above `source`, that can explain a difference there."""
        suspects = {**(dict.fromkeys(self.unused_sizes, "") if resized else {}), **self.warned}
        lines = (
            line
            for (file, line), message in suspects.items()
            if file == source.file
            and (
                line == source.line
                or (line < source.line and not (same_step and "boolean" in message))
            )
        )
        return max(lines, default=source.line)

    def divergence(self, other: Recording, *, resized: bool) -> Divergence | None:
        """The first place where two traces of one function differ, or None."""
        for index, (ours, theirs) in enumerate(zip(self.steps, other.steps, strict=False)):
            same_operation = (ours.kind, ours.wiring) == (theirs.kind, theirs.wiring)
            if same_operation and difference(ours.constants, theirs.constants) is None:
                continue
            same_step = same_operation and ours.source == theirs.source
            cause = "a value is fixed in the trace" if same_step else "the trace took another path"
            # A node that builds a list or reads an attribute has no line, so use a neighbour's.
            nearby = self.steps[index:], other.steps[index:], reversed(self.steps[:index])
            source = next((step.source for step in itertools.chain(*nearby) if step.source), None)
            if source is None:
                return Divergence(cause, None, None)
            return Divergence(cause, source.file, self._explanation(source, same_step, resized))
        return None
