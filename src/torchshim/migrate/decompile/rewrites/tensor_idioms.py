"""Shorter spellings of tensor operators that depend on their neighbours."""

from __future__ import annotations

from torchshim.migrate.decompile import traits
from torchshim.migrate.decompile.ir import FLOAT, INT, Block, Call, Op, Program
from torchshim.migrate.decompile.ir_edits import Readers, users

_REDUCTIONS = traits.kinds("sum mean amax amin std var norm")
_UNIQUE = {
    "aten::_unique2": "unique",
    "aten::unique_dim": "unique",
    "aten::unique_consecutive": "unique_consecutive",
}
_UNIQUE_DEFAULTS = {"sorted": True, "return_inverse": False, "return_counts": False, "dim": None}


def _reflected(first: Op, second: Op) -> str | None:
    """Recognises `n / x` and `n - x`, which TorchScript compiles with the tensor first."""
    if second.inputs[:1] != first.outputs or len(first.inputs) != 1 or len(second.inputs) < 2:
        return None
    number, *options = second.inputs[1:]
    if (first.kind, second.kind) == ("aten::reciprocal", "aten::mul"):
        return "py::div" if number.type in (INT, FLOAT) else None
    # Beside a float, negating an unsigned tensor first gives another result.
    is_difference = (first.kind, second.kind, number.type) == ("aten::neg", "aten::add", INT)
    is_unscaled = [var.equals(1) for var in options] == [True]
    return "py::sub" if is_difference and is_unscaled else None


def _put_numbers_first(block: Block, readers: Readers) -> None:
    ops: list[Op] = []
    for op in block.ops:
        kind = _reflected(ops[-1], op) if ops else None
        if kind and readers[op.inputs[0]] == [op]:
            inputs = [op.inputs[1], *ops.pop().inputs]
            op = Op(kind, inputs, op.outputs, source=op.source)
        ops.append(op)
    block.ops = ops


def _unwrap_dims(block: Block, readers: Readers) -> None:
    """Writes `x.sum(dim)` for `x.sum([dim])`."""
    unwrapped = set()
    for op in block.ops:
        dims = op.arguments.get("dim")
        listed = dims.made_by("prim::ListConstruct") if dims and op.kind in _REDUCTIONS else None
        if dims and listed and len(listed.inputs) == 1 and readers[dims] == [op]:
            op.inputs = [listed.inputs[0] if var is dims else var for var in op.inputs]
            unwrapped.add(listed)
    block.ops = [op for op in block.ops if op not in unwrapped]


def _public_unique(op: Op, readers: Readers) -> Op:
    """The operators always give three results, and Python only those that were asked for."""
    if op.kind not in _UNIQUE or "out0" in op.arguments:
        return op
    options = op.arguments
    tensor = options.pop("self")
    flags = [True, options["return_inverse"].constant, options["return_counts"].constant]
    pairs = list(zip(flags, op.outputs, strict=True))
    if any(flag is not True and (flag is not False or readers[var]) for flag, var in pairs):
        return op
    given = {name: var for name, var in options.items() if not var.equals(_UNIQUE_DEFAULTS[name])}
    call = Call("py::pure_call", [tensor, *given.values()], [var for flag, var in pairs if flag])
    call.module, call.name, call.parameters = "torch", _UNIQUE[op.kind], tuple(given)
    return call


def restore_tensor_idioms(program: Program) -> None:
    for function in program.functions:
        readers = users(function.body)
        for block in function.body.nested():
            _unwrap_dims(block, readers)
            _put_numbers_first(block, readers)
            block.ops = [_public_unique(op, readers) for op in block.ops]
