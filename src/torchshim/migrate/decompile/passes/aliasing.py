"""Which tensors may share memory, and whether a write could tell a view from a copy."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Iterator

from torchshim import _torch
from torchshim.migrate.decompile.effects import is_mutable
from torchshim.migrate.decompile.ir import Function, Op, Program, Var
from torchshim.migrate.decompile.passes.simplifying import carried, jumps, passed

_ATTRIBUTES = "all attributes, since weights may be tied"
# Their schemas do not say that they may give a view of an input.
_MAY_VIEW = (
    *("dropout", "type_as", "einsum", "meshgrid", "broadcast_tensors", "atleast_", "unsafe_"),
    *("sum_to_size", "to_dense", "conj_physical", "cartesian_prod", "dequantize", "pad"),
)


def makes_new_tensors(op: Op) -> bool:
    """Whether it neither keeps its inputs nor gives a view of one."""
    if op.operator is None or op.operator.aliased or any(word in op.kind for word in _MAY_VIEW):
        return False
    return _torch.dispatcher_schema(op.kind, op.operator.schema.overload) is not None


def _written_tensors(op: Op) -> list[Var]:
    if "inplace=" in op.attributes.get("template", ""):
        return op.inputs[:1]
    statistics = [var for name, var in op.arguments.items() if name.startswith("running_")]
    changes_container = op.written and op.written[0].type.kind != "Tensor"
    is_interpreted = changes_container and not op.kind.startswith("aten::_foreach")
    return statistics + ([] if is_interpreted else op.written)


class Aliases:
    """Groups all values that may share memory. A container is grouped with what it holds."""

    def __init__(self, program: Program) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        for function in program.functions:
            if function.owner is program.root.cls:
                self._join(function.body.inputs[1:])  # A caller may pass one tensor twice.
            self._join(function.body.outputs, function)
            for op in function.body.walk():
                self._connect(program, function, op)
        self._writers: dict[Hashable, list[Op]] = collections.defaultdict(list)
        self._order: dict[Op, tuple[Function, int]] = {}
        self._repeated: set[Op] = set()
        for function in program.functions:
            for position, op in enumerate(function.body.walk()):
                self._order[op] = function, position
                if op.kind == "py::loop":
                    self._repeated.update(op.blocks[0].walk())
                for var in _written_tensors(op):
                    self._writers[self._group(var)].append(op)

    def _group(self, member: Hashable) -> Hashable:
        if isinstance(member, Var) and member.root is not None:
            member = _ATTRIBUTES if member.path else member.root
        while (parent := self._parents.get(member, member)) != member:
            self._parents[member] = self._parents.get(parent, parent)
            member = parent
        return member

    def _join(self, variables: Iterable[Var], *others: Hashable) -> None:
        members = [*(var for var in variables if is_mutable(var.type)), *others]
        for member in members[1:]:
            self._parents[self._group(member)] = self._group(members[0])

    def _connect(self, program: Program, function: Function, op: Op) -> None:
        if op.kind == "py::return":
            self._join(op.inputs, function)
        elif op.kind in ("prim::GetAttr", "prim::SetAttr"):
            self._join(op.inputs + op.outputs, _ATTRIBUTES)
        elif callees := program.callees(op):
            for callee in callees:
                self._join(op.outputs, callee)
                for pair in zip(op.inputs, callee.body.inputs, strict=False):
                    self._join(pair)
        else:
            for variables in _sharing(op):
                self._join(variables)

    def is_written(self, var: Var) -> bool:
        return bool(self._writers[self._group(var)])

    def is_written_after(self, var: Var, op: Op) -> bool:
        function, position = self._order[op]
        group = self._group(var)
        if group in map(self._group, [_ATTRIBUTES, *function.body.inputs]):
            return self.is_written(var)  # The function may be called again.
        return any(
            self._order[writer][0] is not function
            or self._order[writer][1] > position
            or writer in self._repeated
            for writer in self._writers[group]
        )


def _sharing(op: Op) -> Iterator[Iterable[Var]]:
    """The sets of values that an operator lets share memory."""
    if op.kind == "prim::If":
        yield from zip(op.outputs, *(block.outputs for block in op.blocks), strict=False)
    elif op.kind == "py::loop":
        body = op.blocks[0]
        yield [op.inputs[0], *body.inputs[: len(body.inputs) - len(op.outputs)]]
        given = map(passed, jumps(body))
        yield from zip(op.outputs, op.inputs[1:], carried(op), *given, strict=True)
    elif op.operator and op.operator.aliased and op.inputs[0].type.kind == "Tensor":
        yield [*op.outputs, *(op.inputs[position] for position in op.operator.aliased)]
    elif (op.outputs or op.written) and not makes_new_tensors(op):
        yield op.inputs + op.outputs
