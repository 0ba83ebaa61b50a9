"""Rewrites the decompiler's IR, so that the generated code calls into a `Run` during export.

Each branch becomes two functions, as `torch.cond` needs. The code also reports which line of the
archive it has reached and which numbers it uses. The `Run` stores attributes and raises exceptions
on its behalf.
"""

from __future__ import annotations

from torchshim.jit.source import SourceLocation
from torchshim.migrate.decompile.ir import (
    ANY,
    UNDEFINED,
    Block,
    Call,
    Function,
    Op,
    Program,
    Type,
    Var,
    constant,
)
from torchshim.migrate.decompile.ir_edits import Replacements, copy_of, rewrite, users
from torchshim.migrate.export import chains, quantized, warnings_once

RUN = "run_that_is_being_exported"
"""The global through which the generated code reaches its `Run`."""

_READ_SHAPE = ("aten::dim", "aten::size", "aten::len")
_CUT_GRADIENTS = {
    *("aten::detach", "aten::detach_", "prim::data", "aten::requires_grad_"),
    *("aten::grad", "aten::backward", "aten::set_grad_enabled", "prim::Enter"),
}
_HAND_ON = ("prim::ListConstruct", "prim::TupleConstruct", "prim::unchecked_cast")


def _ask(method: str, inputs: list[Var], *outputs: Var) -> Op:
    return Call("py::call", inputs, list(outputs), module=RUN, name=method)


def _changed_attribute(op: Op) -> str | None:
    """The name of the attribute whose list or dict an operator changes."""
    for var in op.written:
        if var.type.kind in ("List", "Dict"):
            read = var.made_by("prim::GetAttr")
            return read.name if read else next(reversed(var.path), None)
    return None


def _overload(op: Op) -> str:
    return f"{op.kind}.{op.operator.schema.overload}".removesuffix(".") if op.operator else ""


def _obstacle(op: Op) -> str | None:
    """Why no program can hold this operator. That matters only if the example reaches it."""
    if op.kind == "prim::Constant":
        return "it holds a torch.Generator: trace it without `generator=`"
    classes = (var.type.cls for var in op.inputs if op.operator or op.kind == "prim::CallMethod")
    if (native := next((cls for cls in classes if cls and cls.is_native), None)) is not None:
        return f"it needs a {native.name}, and a program cannot hold an object of a C++ class"
    if op.kind.startswith(("quantized::", "aten::quantize_per")):
        return f"torch.export has no form of {op.kind}"
    return None


def _is_number(type: Type) -> bool:
    if type.kind in ("Optional", "Union"):
        return any(map(_is_number, type.items))
    return type.kind in ("Int", "Float", "Bool", "Number")


def _numbers_taken(op: Op) -> list[Op]:
    """Reports the numbers among an operator's inputs.

    A list of numbers counts only if the operator also takes or returns a tensor. Otherwise the code
    may be reading just one size of a shape.
    """
    variables = [*op.inputs, *op.outputs]
    takes_lists = op.kind not in _HAND_ON and any(var.type.kind == "Tensor" for var in variables)
    taken = [
        var
        for var in op.inputs
        if not var.is_constant
        and any(map(_is_number, var.type.parts() if takes_lists else [var.type]))
    ]
    is_arithmetic = op.outputs and not op.blocks and all(_is_number(v.type) for v in variables)
    method = "pass_on" if is_arithmetic or op.kind in _HAND_ON else "rely_on"
    return [_ask(method, taken)] if taken else []


def _lists_given(op: Op) -> list[Op]:
    """Reports the lists of tensors whose length may follow from a size, such as that of `split`."""
    lists = (var for var in op.outputs if var.type.kind == "List" and op.operator)
    has_tensor = any(var.type.kind == "Tensor" for var in op.inputs) and not op.written
    counted = [var for var in lists if has_tensor and var.type.items[0].kind == "Tensor"]
    return [_ask("rely_on", counted)] if counted else []


def _report_squeezes(body: Block) -> None:
    """Reports each read of a shape after `squeeze`, which depends on whether a size is 1."""

    def rule(op: Op, _: Replacements) -> list[Op] | None:
        squeeze = op.inputs[0].made_by("aten::squeeze") if op.kind in _READ_SHAPE else None
        if squeeze is None:
            return None
        report = _ask("rely_on_squeeze", list(squeeze.inputs))
        report.source = op.source
        return [report, op]

    rewrite(body, rule)


class _Rewriter:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.places: dict[SourceLocation, int] = {}

    def reach(self, place: SourceLocation) -> Op:
        return _ask("reach", [constant(self.places.setdefault(place, len(self.places)))])

    def block(self, block: Block, function: Function) -> None:
        ops: list[Op] = []
        place = source = None
        for op, previous in zip(block.ops, [None, *block.ops], strict=False):
            # A store has no line of its own, and must not get the last one of a callee.
            if (source := op.source or source) is not None and source != place:
                ops.append(self.reach(place := source))
            if chains.is_plain_branch(op):
                ops += self.branch(op, previous, function)
            else:
                for inner in op.blocks:
                    self.block(inner, function)
                ops += [] if self.program.callees(op) else _numbers_taken(op)
                ops += [_ask("note_cut", [])] if op.kind in _CUT_GRADIENTS else []
                ops += [*self.instead_of(op), *_lists_given(op)]
            if op.blocks or self.program.callees(op):
                place = None
        block.ops = ops

    def instead_of(self, op: Op) -> list[Op]:
        if (overload := _overload(op)) in quantized.OPERATORS:
            return [_ask("compute_quantized", [constant(overload), *op.inputs], *op.outputs)]
        if (reason := _obstacle(op)) is not None:
            return [_ask("refuse", [constant(reason)], *op.outputs)]
        if op.kind == "prim::data":  # torch.export takes what `.data` gives for a constant
            return [Call("py::call", op.inputs, op.outputs, module="torch", name="detach")]
        if op.kind == "aten::set_data":
            return [_ask("set_data", op.inputs)]
        if op.kind == "prim::SetAttr":
            return [_ask("store", [*op.inputs, constant(op.name)])]
        if op.kind == "prim::RaiseException":
            return [_ask("fail", [constant(op.name), *op.inputs])]
        if (name := _changed_attribute(op)) is not None:
            return [op, _ask("note_change", [constant(name)])]
        return [] if op.kind in warnings_once.ONLY_TALK else [op]

    def branch(self, op: Op, previous: Op | None, function: Function) -> list[Op]:
        (condition,) = op.inputs
        if previous is not None and condition.made_by("aten::Bool") is previous:
            # A tensor is a better condition for torch.cond than a number read from it.
            (condition,) = previous.inputs
        # The receiver stays first, which is how a call of its own `forward` is told from a layer's.
        first = function.body.inputs[:1]
        operands = list(
            dict.fromkeys([*first, *(v for b in op.blocks for v in chains.captured(b))])
        )
        then, otherwise = (sum(1 for _ in block.walk()) for block in op.blocks)
        shorter = constant(then <= otherwise)
        sides = [constant(self.outlined(block, operands, function)) for block in op.blocks]
        call = _ask("branch", [condition, *sides, shorter, *operands], results := Var(ANY))
        return [call, Op("prim::TupleUnpack", [results], op.outputs)] if op.outputs else [call]

    def outlined(self, block: Block, operands: list[Var], outer: Function) -> Function:
        parameters = [Var(var.type, var.hint or "value") for var in operands]
        body = copy_of(Block(operands, block.ops, block.outputs), parameters)
        body.inputs = parameters
        for index, var in enumerate(body.outputs):
            if var.constant is UNDEFINED:
                body.outputs[index] = Var(var.type)
                body.ops.append(_ask("unset", [], body.outputs[index]))
        body.ops.append(Op("prim::TupleConstruct", body.outputs, [results := Var(ANY)]))
        body.outputs = [results]
        function = Function(f"{outer.name}_branch", body, ANY, {}, (), None, is_traced=False)
        self.program.free_functions.append(function)
        self.function(function)
        return function

    def function(self, function: Function) -> None:
        body = function.body
        self.block(body, function)
        body.ops.append(Op("py::return", body.outputs, []))
        body.outputs = []
        readers = users(body)
        for block in body.nested():
            block.ops = [
                op for op in block.ops if op.kind != "aten::Bool" or readers[op.outputs[0]]
            ]


def report_to_run(program: Program) -> list[SourceLocation]:
    """Instruments a program whose branches still have outputs.

    Returns the source lines that the argument of `Run.reach` indexes.
    """
    rewriter = _Rewriter(program)
    warnings_once.drop_flags(program)
    for function in program.functions:
        _report_squeezes(function.body)
        chains.cut_chains(function.body)
        rewriter.function(function)
    return list(rewriter.places)
