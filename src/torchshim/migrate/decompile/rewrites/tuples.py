"""Lets `x.shape` and `x.split(2)` stay tuples where nothing needs TorchScript's list."""

from __future__ import annotations

from torchshim.migrate.decompile.analyses.aliases import takes_tuple
from torchshim.migrate.decompile.ir import Function, Op, Var, constant, pure_call
from torchshim.migrate.decompile.ir_edits import Replacements, rewrite, users
from torchshim.migrate.decompile.operators.conversions import gives_sizes

_REWRITTEN = {"aten::slice", "aten::add", "aten::eq", "aten::ne"}


class _Sizes:
    """The lists of sizes in a function that nothing changes, keeps or prints."""

    def __init__(self, function: Function) -> None:
        self.readers = users(function.body)
        self.tuples: set[Var] = set()

    def is_only_read(self, sizes: Var) -> bool:
        return all(
            isinstance(user, Op)
            and not any(var.root is sizes for var in user.inputs)
            and (user.kind in _REWRITTEN or takes_tuple(user, sizes))
            for user in self.readers[sizes]
        )

    def items(self, var: Var) -> list[Var] | None:
        """The items of a list that is written out for one use."""
        if isinstance(var.constant, list):
            return [constant(int(item)) for item in var.constant]
        made = var.made_by("prim::ListConstruct")
        return made.inputs if made is not None and len(self.readers[var]) == 1 else None

    def as_tuple(self, var: Var) -> Op:
        if (items := self.items(var)) is None:
            return pure_call("tuple", [var], Var(var.type))
        return Op("prim::TupleConstruct", items, [Var(var.type)])

    def rule(self, op: Op, _: Replacements) -> list[Op] | None:
        if gives_sizes(op):
            op.is_only_read = self.is_only_read(op.outputs[0])
            self.tuples.update(op.outputs if op.is_only_read else ())
        elif op.operator and [var.type.kind for var in op.outputs] == ["List"]:
            op.is_only_read = all(takes_tuple(u, *op.outputs) for u in self.readers[op.outputs[0]])
        if self.tuples.isdisjoint(op.inputs):
            return None
        if op.kind == "aten::slice":
            (result,) = op.outputs
            if self.is_only_read(result):
                self.tuples.add(result)
                return None
            op.outputs = [Var(result.type, op=op)]
            return [op, pure_call("list", op.outputs.copy(), result)]
        if op.kind == "aten::add":
            parts = ([var] if (items := self.items(var)) is None else items for var in op.inputs)
            inputs = [var for part in parts for var in part]
            return [Op("py::concatenate", inputs, op.outputs, source=op.source)]
        if op.kind not in ("aten::eq", "aten::ne"):
            return None
        made = {var: self.as_tuple(var) for var in op.inputs if var not in self.tuples}
        op.inputs = [made[var].outputs[0] if var in made else var for var in op.inputs]
        return [*made.values(), op]


def keep_tuples(function: Function) -> bool:
    """Returns whether it replaced any operator, which may have left an unused list."""
    return rewrite(function.body, _Sizes(function).rule)
