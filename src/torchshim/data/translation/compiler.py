"""Puts a graph of nodes in order, as the columns to gather and a program to run on them."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any, NamedTuple

import torch

from torchshim.data.columns import Column
from torchshim.data.program import Program
from torchshim.data.refusal import Line
from torchshim.data.translation.nodes import (
    DRAWS,
    ROWS,
    Call,
    Node,
    Take,
    by_torch,
    fallible,
    in_range,
)
from torchshim.data.translation.pictures import Picture
from torchshim.data.translation.trace import Trace
from torchshim.data.views import address_of, strides_of

_Step = tuple[Node, Any, tuple[Any, ...]]


class Compiled(NamedTuple):
    columns: list[Column]
    program: Program | None
    lines: list[Line | None]  # of each step


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    # A tensor counts as contiguous whatever stride an axis of one item has.
    return tensor.detach() if tensor.is_contiguous() and 1 not in tensor.shape else _copy(tensor)


def _as_stacked(fields: list[Node]) -> list[Node]:
    """Makes each field contiguous, with its own memory, like the tensors that torch stacks."""
    owners, results = set[Node](), list[Node]()
    for field in fields:
        owner = field
        while isinstance(owner, Call) and owner.is_view:
            owner = owner.arguments[0]
        if isinstance(field, Take):
            results.append(dataclasses.replace(field) if field in owners else field)
        elif not field.is_tensor:
            results.append(field)
        elif owner in owners:
            results.append(by_torch(_copy, field))
        else:
            results.append(field if isinstance(field, Picture) else by_torch(_whole, field))
        owners.add(owner)
    return results


def _bounds_of(node: Node) -> object:
    """A key that is equal for `Take` nodes that fail for the same rows."""
    node = node.source if isinstance(node, Picture) else node
    return (node.index, len(node.column)) if isinstance(node, Take) else None


def _is_free(node: Node, uses: collections.Counter[Node]) -> bool:
    if isinstance(node, Call) and node.is_view:
        keeps_items = node.function in (torch.Tensor.numpy, torch.from_numpy)
        return keeps_items and uses[node] == 1 and _is_free(node.arguments[0], uses)
    is_new = isinstance(node, (Take, Picture)) or (isinstance(node, Call) and node.in_place)
    return bool(is_new) and uses[node] == 1


def _in_place_where_free(steps: list[_Step], fields: list[Node]) -> list[_Step]:
    """Lets a step overwrite an input that nothing else uses, as allocating costs more than math."""
    used = (each for *_, arguments in steps for each in arguments if isinstance(each, Node))
    uses = collections.Counter([*fields, *used])
    return [
        (node, node.in_place, arguments)
        if isinstance(node, Call) and node.in_place and _is_free(arguments[0], uses)
        else (node, function, arguments)
        for node, function, arguments in steps
    ]


def _geometry(array: Any) -> object:
    return address_of(array), tuple(array.shape), strides_of(array), array.dtype


def _watched(trace: Trace, given: list[Column]) -> list[Column]:
    """Guards the dataset's tensors, except those that are whole columns, which C++ checks."""
    unguarded, columns = dict(trace.tensors), []
    wholes = {_geometry(each): each for each in trace.tensors.values() if each.ndim}
    for column in given:
        part = wholes.get(_geometry(column.parts[0]), column.parts[0])
        unguarded.pop(id(part), None)
        columns.append(column._replace(parts=(part,)))
    for tensor in trace.tensors.values():
        known = _geometry(tensor)
        trace.guards.at_each_pass.append(lambda t=tensor, k=known: _geometry(t) == k)  # type: ignore[misc]
    for tensor in unguarded.values():
        trace.guard_tensor(tensor)
    return columns


def compile_fields(trace: Trace, fields: list[Node]) -> Compiled:
    compiled = _compile(_as_stacked(fields), list(fallible.get()), trace.draws)
    return compiled._replace(columns=_watched(trace, compiled.columns))


def compile_proof() -> Compiled:
    """Compiles only the steps that may fail. For a `Take`, that is the check of its index."""
    checks = [node for node in fallible.get() if not node.is_constant]
    takes = {_bounds_of(node): node for node in checks if isinstance(node, Take)}
    others = [node for node in checks if not isinstance(node, Take)]
    indices = [in_range(take.index, 0, len(take.column) - 1) for take in takes.values()]
    return _compile([], others + indices, 0)


def _visit(node: Node, seen: set[Node], takes: list[Take], steps: list[_Step]) -> None:
    """Appends the node to `takes` or `steps`, after the nodes that it depends on."""
    if node in seen:
        return
    seen.add(node)
    if isinstance(node, Take) and node.index is ROWS:
        takes.append(node)
        return
    function, arguments = node.step()
    for argument in arguments:
        if isinstance(argument, Node):
            _visit(argument, seen, takes, steps)
    steps.append((node, function, arguments))


def _compile(fields: list[Node], checks: list[Node], draws: int) -> Compiled:
    takes, steps = list[Take](), list[_Step]()
    seen: set[Node] = {ROWS, DRAWS}
    for node in fields:
        _visit(node, seen, takes, steps)
    for node in checks:
        if not (isinstance(node, Take) and _bounds_of(node) in map(_bounds_of, seen)):
            _visit(node, seen, takes, steps)
    columns = [Column((take.column,), None, take.dtype) for take in takes]
    steps = _in_place_where_free(steps, fields)
    if takes == fields and not (steps or draws):
        return Compiled(columns, None, [])
    constants = [
        each for *_, arguments in steps for each in arguments if not isinstance(each, Node)
    ]
    values = [ROWS, DRAWS, *takes, *constants, *(node for node, *_ in steps)]
    slots = {id(value): slot for slot, value in enumerate(values)}
    program = Program(
        constants,
        [
            (function, tuple(slots[id(each)] for each in arguments))
            for _, function, arguments in steps
        ],
        [slots[id(field)] for field in fields],
        draws,
    )
    return Compiled(columns, program, [node.line for node, *_ in steps])
