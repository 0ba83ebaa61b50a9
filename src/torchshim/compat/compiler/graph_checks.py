"""Finds the differences from Python that show only once types and aliases are known."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torchshim.compat.compiler.diagnostics import CompileError, Diagnostic, places_in
from torchshim.compat.compiler.scope import Marks

_SAME_TEXT = re.compile(r"\b(int|bool|NoneType|Tensor|Optional|Union|List|Dict|Tuple)\b|[][(), ]")
_SAME_ALONE = re.compile(r"\b(str|Device)\b")


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _is_written_alike(type_name: str) -> bool:
    """Whether Python and TorchScript format this type alike.

    They differ for floats, for a tensor by itself, and for strings and devices in a container.
    """
    if not re.search("List|Dict|Tuple", type_name):
        type_name = _SAME_ALONE.sub("", type_name)
    return type_name != "Tensor" and not _SAME_TEXT.sub("", type_name)


def _marked(nodes: list[Any], places: set[str], kind: str) -> Iterator[tuple[Any, str]]:
    for node in nodes if places else ():
        if node.kind() == kind and (found := places_in(node.sourceRange())) and found[0] in places:
            yield node, found[0]


def _containers_in(value: Any) -> Iterator[Any]:
    """The lists and dicts that are written out inside this one, at any depth."""
    for item in value.node().inputs() if value.node().kind().endswith("Construct") else ():
        if item.node().kind() in ("prim::ListConstruct", "prim::DictConstruct"):
            yield item
        yield from _containers_in(item)


def require_same_meaning(method: Any, marks: Marks) -> None:
    """Raises CompileError if the method, or code that it calls, differs from its Python."""
    if not any(marks.values()):
        return
    graph = method.inlined_graph
    nodes = list(_nodes(graph))
    for node, place in _marked(nodes, marks["text"], "aten::format"):
        template, *values = node.inputs()
        if template.node().kind() == "aten::pop":
            name = values[0].type().annotation_str
            if not _is_written_alike(name):
                reason = (
                    f"TorchScript does not write a {name} as Python does. Return the value "
                    "itself, or make the text from ints and strings"
                )
                raise CompileError(Diagnostic(place, reason))
    if copies := list(_marked(nodes, marks["global"], "aten::pop")):
        aliases = graph.alias_db()
        stored = [list(node.inputs())[1] for node in nodes if node.kind() == "prim::SetAttr"]
    for node, place in copies:
        for value in _containers_in(next(node.inputs())):
            if aliases.has_writers(value) or any(
                aliases.may_contain_alias(each, value) for each in stored
            ):
                reason = (
                    "this global list or dict may be changed, but an archive has no global state. "
                    "Make it an attribute of the module"
                )
                raise CompileError(Diagnostic(place, reason))
