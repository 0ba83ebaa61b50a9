"""TorchScript takes a subscript apart into one operator for each item. This joins them again."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from torchshim.migrate.decompile.analyses.aliases import Aliases, makes_new_tensors
from torchshim.migrate.decompile.analyses.effects import effect_of
from torchshim.migrate.decompile.analyses.index_kinds import has_dimensions, is_mask
from torchshim.migrate.decompile.analyses.subscripts import Subscript, is_view
from torchshim.migrate.decompile.ir import (
    Block,
    Effect,
    Function,
    Indexing,
    Op,
    Program,
    Var,
    constant,
)
from torchshim.migrate.decompile.ir_edits import Replacements, identity, rewrite, users
from torchshim.migrate.decompile.operators.python import UPDATES
from torchshim.migrate.decompile.rewrites.simplification import drop_dead_code

_INDEXING = ("aten::index", "aten::index_put", "aten::index_put_")


class _Plan(NamedTuple):
    """The `Indexing` that replaces an operator."""

    subscript: Subscript
    kind: str
    value: Var | None = None
    update: str = ""

    def carried_out(self, op: Op) -> Op:
        items, inputs = self.subscript.numbered()
        inputs, outputs = (
            (inputs, op.outputs) if self.value is None else ([*inputs, self.value], [])
        )
        return Indexing(self.kind, inputs, outputs, source=op.source, name=self.update, items=items)


_Plans = dict[Op, _Plan | Var | None]
"""For each operator: its new form, an existing value that replaces it, or None to drop it."""


def _is_plain_update(op: Op) -> bool:
    options = op.inputs[2:]
    is_on_tensor = op.kind in UPDATES and op.inputs[0].type.kind == "Tensor"
    return is_on_tensor and all(var.equals(1) or var.equals(None) for var in options)


def _like(op: Op) -> list[Op]:
    """The operators with which a script turns a stored number into a tensor like the target."""
    is_store = op.kind in ("aten::copy_", "aten::index_put_")
    made = op.inputs[-2].made_by("aten::tensor") if is_store else None
    if made is None or made.inputs[0].type.kind not in ("Int", "Float", "Bool"):
        return []
    _, dtype, device, requires_grad = made.inputs
    reads = [op for op in (dtype.made_by("prim::dtype"), device.made_by("prim::device")) if op]
    is_like = [identity(read.inputs[0]) for read in reads] == [identity(op.inputs[0])] * 2
    return [made, *reads] if is_like and requires_grad.equals(False) else []


class _Planner:
    """Merges only between two writes in a block, so that no read moves past a write."""

    def __init__(self, function: Function, aliases: Callable[[], Aliases]) -> None:
        self.function, self.aliases = function, aliases
        self.readers = users(function.body)
        self.stretches: dict[Op | Block, object] = {}
        for block in function.body.nested():
            stretch = object()
            for op in block.ops:
                self.stretches[op] = stretch
                stretch = object() if effect_of(op) == Effect.WRITES else stretch
        self.subscripts: dict[Var, Subscript] = {}
        self.plans: _Plans = {}

    def adjoins(self, first: Op | Block, second: Op) -> bool:
        return self.stretches.get(first) is self.stretches[second]

    def earlier(self, op: Op) -> Subscript | None:
        """The subscript that gives the first input, if nothing else needs that value."""
        var = op.inputs[0]
        is_named = var.hint and not self.function.is_traced
        if var not in self.subscripts or is_named or not self.adjoins(var.op or op, op):
            return None
        is_alone = set(self.readers[var]) <= {op, *_like(op)} and op.inputs.count(var) == 1
        return self.subscripts[var] if is_alone else None

    def earlier_view(self, op: Op) -> Subscript | None:
        earlier = self.earlier(op)
        return earlier if earlier and is_view(earlier.parts[-1]) else None

    def may_act_as_int(self, index: Var) -> bool:
        """Whether Python might treat this index tensor as an int, as it does a 0-dimensional one.

        In a trace it did not, or the trace would hold no indexing operator.
        """
        return not (self.function.is_traced or is_mask(index) or has_dimensions(index))

    def indices(self, op: Op) -> list[Var]:
        """The indices of an indexing operator. Empty if a subscript might read them differently."""
        if op.kind not in _INDEXING or op.inputs[0].type.kind != "Tensor" or "out" in op.arguments:
            return []
        listed = op.inputs[1]
        made = listed.made_by("prim::ListConstruct")
        if made is None or any(
            getattr(u, "kind", "") not in _INDEXING for u in self.readers[listed]
        ):
            return []
        tensors = {dim: var for dim, var in enumerate(made.inputs) if not var.equals(None)}
        if not tensors or any(var.type.kind != "Tensor" for var in tensors.values()):
            return []
        # With non-adjacent indices, one that acts as an int changes the order of the dimensions.
        lie_apart = max(tensors) - min(tensors) >= len(tensors)
        return [] if lie_apart and any(map(self.may_act_as_int, tensors.values())) else made.inputs

    def extended(self, op: Op) -> Subscript:
        def step(start: Subscript | None) -> Subscript | None:
            return start and (start.viewed(op) if is_view(op) else start.indexed(op, indices))

        indices = self.indices(op)
        subscript = step(self.earlier_view(op)) or step(Subscript(op.inputs[0]))
        assert subscript is not None
        return subscript

    def is_used_at_once(self, op: Op) -> bool:
        """Whether its result is only read, and only before the next write."""
        return all(
            isinstance(user, Op) and self.adjoins(user, op) and makes_new_tensors(user)
            for user in self.readers[op.outputs[0]]
        )

    def must_copy(self, op: Op) -> bool:
        """Whether it needs a clone: the operator copies, but the subscript may give a view.

        That matters only if the source or the result is written later.
        """
        if not all(index.equals(None) or self.may_act_as_int(index) for index in self.indices(op)):
            return False
        return not self.is_used_at_once(op) and any(
            self.aliases().is_written_after(var, op) for var in (*op.outputs, op.inputs[0])
        )

    def stored(self, op: Op, value: Var) -> Var:
        """The number that a script or a trace made a tensor of to store it, or else `value`."""
        if (like := _like(op)) and self.readers[value] == [op]:
            return like[0].inputs[0]
        tensor = value.constant
        if not isinstance(tensor, torch.Tensor) or tensor.dim() or tensor.is_meta:
            return value
        is_plain = not (tensor.is_quantized or tensor.requires_grad)
        return (
            constant(tensor.item()) if is_plain and not self.aliases().is_written(value) else value
        )

    def plan_store(self, op: Op, target: Subscript, value: Var, previous: Op | None) -> None:
        self.plans[op] = _Plan(target, "py::store", self.stored(op, value))
        if previous is None or previous.outputs != [value] or not _is_plain_update(previous):
            return
        updated = self.earlier(previous)
        if updated and updated.is_same(target) and self.readers[value] == [op]:
            self.plans[op] = None
            self.plans[previous] = _Plan(updated, "py::store", previous.inputs[1], previous.kind)

    def plan(self, op: Op, previous: Op | None) -> None:
        """`previous` is the last operator before it that touched any data."""
        if is_view(op) or (op.kind == "aten::index" and self.indices(op)):
            subscript = self.subscripts[op.outputs[0]] = self.extended(op)
            if subscript.takes_all and self.is_used_at_once(op):
                self.plans[op] = subscript.base
            elif any(part.kind != "aten::unsqueeze" for part in subscript.parts):
                copies = not is_view(op) and self.must_copy(op)
                self.plans[op] = _Plan(
                    subscript, "py::copy_subscript" if copies else "py::subscript"
                )
        elif op.kind == "aten::index_put_" and op.inputs[3].equals(False) and self.indices(op):
            self.plan_store(op, self.extended(op), op.inputs[2], previous)
        elif (
            op.written
            and not self.readers[op.outputs[0] if op.outputs else op.inputs[0]]
            and (view := self.earlier_view(op))
        ):
            is_copy = op.kind == "aten::copy_" and op.inputs[-1].equals(False)
            if op.kind == "aten::fill_" or (is_copy and op.inputs[1].type.kind == "Tensor"):
                self.plan_store(op, view, op.inputs[1], previous)
            elif _is_plain_update(op):
                self.plans[op] = _Plan(view, "py::store", op.inputs[1], op.kind)

    def run(self) -> _Plans:
        for block in self.function.body.nested():
            previous = None
            for op in block.ops:
                self.plan(op, previous)
                if not is_view(op) and effect_of(op, shapes_change=False) > Effect.NONE:
                    previous = op
        return self.plans


def _merge(function: Function, plans: _Plans) -> None:
    def rule(op: Op, replacements: Replacements) -> list[Op] | None:
        if op not in plans:
            return None
        if op.written:
            replacements[op.outputs[0]] = op.inputs[0]
        plan = plans[op]
        if isinstance(plan, Var):
            replacements[op.outputs[0]] = plan
        return [plan.carried_out(op)] if isinstance(plan, _Plan) else []

    if rewrite(function.body, rule):
        drop_dead_code(function.body)


def merge_indexing(program: Program) -> None:
    aliases = functools.cache(lambda: Aliases(program))
    planned = [(function, _Planner(function, aliases).run()) for function in program.functions]
    for function, plans in planned:
        _merge(function, plans)
