"""Which tensors may share memory, and whether a write could tell a view from a copy."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable

from torchshim._common.dispatcher import dispatcher_schema
from torchshim.migrate.decompile import traits
from torchshim.migrate.decompile.analyses.effects import is_mutable
from torchshim.migrate.decompile.analyses.flows import Attribute, Groups, Place, Read, flows
from torchshim.migrate.decompile.ir import Block, Call, Function, Op, Program, Var

# Weights may be tied, so all attributes are one group.
_ATTRIBUTES = Attribute("")


def makes_new_tensors(op: Op) -> bool:
    """Whether it neither keeps its inputs nor gives a view of one."""
    if op.operator is None or op.operator.aliased or op.kind in traits.MAY_VIEW:
        return False
    return dispatcher_schema(op.kind, op.operator.schema.overload) is not None


def takes_tuple(user: Op | Block, items: Var) -> bool:
    """Whether a tuple would serve a reader of this list as well."""
    if isinstance(user, Block) or any((var.root or var) is items for var in user.written):
        return False
    if user.kind in traits.READ_ANY_SEQUENCE:
        return (user.inputs[0].root or user.inputs[0]) is items or user.kind == "py::iterate"
    is_torch = user.module == "torch.nn.functional" if isinstance(user, Call) else user.operator
    gives_tensor = any(var.type.kind == "Tensor" for var in user.outputs)
    return bool(is_torch) and (gives_tensor or user.kind in ("aten::extend", "aten::add_"))


def _written_tensors(op: Op) -> list[Var]:
    statistics = [var for name, var in op.arguments.items() if name.startswith("running_")]
    changes_container = op.written and op.written[0].type.kind != "Tensor"
    is_interpreted = changes_container and not op.kind.startswith("aten::_foreach")
    return statistics + ([] if is_interpreted else op.written)


class Aliases:
    """Groups all values that may share memory. A container is grouped with what it holds."""

    def __init__(self, program: Program) -> None:
        self._groups = Groups()
        for function in program.functions:
            if function.owner is program.root.cls:
                self._join(function.body.inputs[1:])  # A caller may pass one tensor twice.
            for source, target in flows(program, function):
                self._join([source.var if isinstance(source, Read) else source, target])
        for op in program.ops:
            self._join([] if program.callees(op) else _sharing(op))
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

    def _group(self, place: Place) -> Hashable:
        if isinstance(place, Attribute) or (isinstance(place, Var) and place.path):
            return self._groups.find(_ATTRIBUTES)
        return self._groups.find(place.root or place if isinstance(place, Var) else place)

    def _join(self, places: Iterable[Place]) -> None:
        members = [each for each in places if not isinstance(each, Var) or is_mutable(each.type)]
        for member in members[1:]:
            self._groups.join(self._group(members[0]), self._group(member))

    def is_written(self, var: Var) -> bool:
        return bool(self._writers[self._group(var)])

    def is_written_after(self, var: Var, op: Op) -> bool:
        function, position = self._order[op]
        group = self._group(var)
        if group in {self._group(_ATTRIBUTES), *map(self._group, function.body.inputs)}:
            return self.is_written(var)  # The function may be called again.
        return any(
            self._order[writer][0] is not function
            or self._order[writer][1] > position
            or writer in self._repeated
            for writer in self._writers[group]
        )


def _sharing(op: Op) -> list[Var]:
    """The values that may share memory through this operator, other than by plain data flow."""
    if op.kind == "py::loop":
        return [op.inputs[0], *op.blocks[0].inputs[: len(op.blocks[0].inputs) - len(op.outputs)]]
    if op.operator and op.operator.aliased and op.inputs[0].type.kind == "Tensor":
        return [*op.outputs, *(op.inputs[position] for position in op.operator.aliased)]
    may_share = (op.outputs or op.written) and op.kind != "prim::If" and not makes_new_tensors(op)
    return op.inputs + op.outputs if may_share or op.kind == "prim::SetAttr" else []
