"""Checks the IR's invariants, which every pass must keep."""

from __future__ import annotations

from collections.abc import Iterator

from torchshim.migrate.decompile.ir import Block, Op, Program, Var


def _shape_problems(program: Program, op: Op, loop: Op | None) -> Iterator[str]:
    if op.operator and len(op.inputs) < len(op.operator.schema.arguments):
        yield "has fewer inputs than its schema"
    # A call through an interface may reach any method of its name.
    callees = program.callees(op) if op.callees or (op.inputs and op.inputs[0].type.cls) else []
    if any(len(callee.body.inputs) != len(op.inputs) for callee in callees):
        yield "has other inputs than its callee"
    if op.kind == "prim::If" and [len(b.outputs) for b in op.blocks] != [len(op.outputs)] * 2:
        yield "has other outputs than its two blocks"
    if op.kind == "py::loop" and len(op.inputs) != len(op.outputs) + 1:
        yield "lacks an initial value"
    is_jump = op.kind in ("py::break", "py::continue")
    if is_jump and (loop is None or len(op.carried) != len(loop.outputs)):
        yield "does not fit the loop around it"


def verify(program: Program, last_pass: str) -> None:
    """Raises an AssertionError that names the pass, the function and the operator."""
    defined, visible = set[Var](), set[Var]()

    def unknown(variables: list[Var]) -> list[str]:
        is_known = all(var.is_constant or (var.root or var) in visible for var in variables)
        return [] if is_known else ["reads a value that is not defined there"]

    def declare(variables: list[Var], op: Op | None) -> Iterator[str]:
        if not defined.isdisjoint(variables) or any(var.op is not op for var in variables):
            yield "gives a value that something else defines"
        defined.update(variables)
        visible.update(variables)

    def problems(block: Block, loop: Op | None) -> Iterator[str]:
        yield from (f"a block {text}" for text in declare(block.inputs, None))
        for op in block.ops:
            found = [*unknown(op.inputs), *_shape_problems(program, op, loop)]
            for inner in op.blocks:
                yield from problems(inner, op if op.kind == "py::loop" else loop)
            yield from (f"{op.kind} {text}" for text in [*found, *declare(op.outputs, op)])
        yield from (f"a block {text}" for text in unknown(block.outputs))
        visible.difference_update(block.inputs, *(op.outputs for op in block.ops))

    for function in program.functions:
        for problem in problems(function.body, None):
            raise AssertionError(f"{last_pass} broke {function.qualified_name}: {problem}")
