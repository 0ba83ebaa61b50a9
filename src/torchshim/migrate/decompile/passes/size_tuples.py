"""Lets `x.shape` stay a tuple where nothing needs the list that TorchScript gives."""

from __future__ import annotations

from torchshim.migrate.decompile.editing import Replacements, rewrite, users
from torchshim.migrate.decompile.ir import Block, Effect, Function, Op, Var, expression
from torchshim.migrate.decompile.operators.conversions import AS_TUPLE, gives_sizes

Readers = dict[Var, list[Op | Block]]

_READ_ANY_SEQUENCE = {
    "aten::__getitem__",
    "aten::__contains__",
    "aten::len",
    "aten::list",
    "aten::tensor",
    "prim::ListUnpack",
}
_REWRITTEN = {"aten::slice", "aten::add", "aten::eq", "aten::ne"}


def _takes_tuple(user: Op, sizes: Var) -> bool:
    if user.kind == "py::expression":
        is_functional = user.attributes["template"].startswith("F.")
        return is_functional and all(var.type.kind == "Tensor" for var in user.outputs)
    if user.kind in _READ_ANY_SEQUENCE:
        return user.inputs[0] is sizes
    if user.kind in ("aten::extend", "aten::add_"):
        return user.inputs[0] is not sizes
    gives_tensor = any(var.type.kind == "Tensor" for var in user.outputs)
    takes_ints = user.operator is not None and all(
        "int" in argument.type.lower()
        for argument, var in zip(user.operator.schema.arguments, user.inputs, strict=False)
        if var is sizes
    )
    return gives_tensor and takes_ints and user.kind.startswith("aten::")


def loop_heads(function: Function) -> dict[Op | None, Op]:
    """Each `for` loop, by the operator that gives what it goes over."""
    loops = (op for op in function.body.walk() if op.kind == "py::loop")
    return {op.inputs[0].op: op for op in loops if "target" in op.attributes}


class _Sizes:
    """The lists of sizes in a function that nothing changes, keeps or prints."""

    def __init__(self, function: Function) -> None:
        self.readers: Readers = users(function.body)
        self.heads = loop_heads(function)
        self.tuples: set[Var] = set()

    def is_only_read(self, sizes: Var) -> bool:
        return all(
            isinstance(user, Op)
            and not any(var.root is sizes for var in user.inputs)
            and (user in self.heads or user.kind in _REWRITTEN or _takes_tuple(user, sizes))
            for user in self.readers[sizes]
        )

    def items(self, var: Var) -> list[Var] | None:
        """The items of a list that is written out for one use."""
        made = var.made_by("prim::ListConstruct")
        return made.inputs if made is not None and len(self.readers[var]) == 1 else None

    def sequence(self, var: Var, inputs: list[Var], *, unpacked: bool) -> str:
        """Template text for `var` as a tuple or as items of a display. Adds to `inputs`."""
        items = self.items(var)
        if isinstance(var.constant, list):
            names = [str(int(item)) for item in var.constant]
        elif items is not None:
            names = [f"_{len(inputs) + index}" for index in range(len(items))]
            inputs += items
        else:
            name = f"_{len(inputs)}"
            inputs.append(var)
            return f"*{name}, " if unpacked else name if var in self.tuples else f"tuple({name})"
        text = "".join(f"{name}, " for name in names)
        return text if unpacked else f"({text})"

    def rule(self, op: Op, _: Replacements) -> list[Op] | None:
        if gives_sizes(op) and self.is_only_read(op.outputs[0]):
            op.attributes[AS_TUPLE] = True
            self.tuples.add(op.outputs[0])
        if self.tuples.isdisjoint(op.inputs):
            return None
        inputs: list[Var] = []
        if op.kind == "aten::slice":
            (result,) = op.outputs
            if self.is_only_read(result):
                self.tuples.add(result)
                return None
            op.outputs = [Var(result.type, op=op)]
            return [op, expression("list(_0)", op.outputs.copy(), result, source=op.source)]
        if op.kind == "aten::add":
            text = f"[{''.join(self.sequence(var, inputs, unpacked=True) for var in op.inputs)}]"
        elif op.kind in ("aten::eq", "aten::ne"):
            comparison = " == " if op.kind == "aten::eq" else " != "
            text = comparison.join(self.sequence(var, inputs, unpacked=False) for var in op.inputs)
        else:
            return None
        return [expression(text, inputs, *op.outputs, effect=Effect.READS, source=op.source)]


def keep_sizes_as_tuples(function: Function) -> bool:
    """Returns whether it may have left a list that nothing reads."""
    return rewrite(function.body, _Sizes(function).rule)
