"""Turns TorchScript's one kind of loop, with a count and a condition, into `for` or `while`."""

from __future__ import annotations

import re

from torchshim.migrate.decompile.analyses.effects import changed_containers
from torchshim.migrate.decompile.ir import (
    ANY,
    BOOL,
    INT,
    Block,
    Iteration,
    Op,
    Program,
    Var,
    constant,
)
from torchshim.migrate.decompile.ir_edits import Readers, identity, substitute, users

_ENDLESS = 2**63 - 1


def _conjunction(var: Var) -> tuple[Var, Var]:
    both = var.made_by("aten::__and__")
    return (both.inputs[0], both.inputs[1]) if both else (var, constant(True))


def _restore_count(loop: Op) -> None:
    """Saving rewrites a `for` that can break as a `while` with a counter. This undoes it."""
    body = loop.blocks[0]
    test, going = _conjunction(body.outputs[0])
    below = test.made_by("aten::lt")
    step = below.inputs[0].made_by("aten::add") if below else None
    if (
        not below
        or not step
        or not step.inputs[1].equals(1)
        or step.inputs[0] not in body.inputs[1:]
    ):
        return
    position, count = body.inputs.index(step.inputs[0]), below.inputs[1]
    first_test, starts = _conjunction(loop.inputs[1])
    above = first_test.made_by("aten::gt")
    is_entered = (
        above is not None and list(map(identity, above.inputs)) == [identity(count), "0"]
    ) or (first_test.equals(True) and type(count.constant) is int and count.constant > 0)
    counts_up = loop.inputs[1 + position].equals(0) and body.outputs[position] is below.inputs[0]
    if is_entered and counts_up:
        counter, body.inputs[position] = body.inputs[position], Var(count.type)
        # The counter is still carried, in case its last value is read after the loop.
        substitute(body, {body.inputs[0]: counter})
        body.inputs[0], body.outputs[0], loop.inputs[:2] = counter, going, [count, starts]


def _as_python_loop(before: list[Op], loop: Op, readers: Readers) -> None:
    body = loop.blocks[0]
    if loop.inputs[0].equals(_ENDLESS):
        _restore_count(loop)
    is_while = loop.inputs[0].equals(_ENDLESS) and not readers[body.inputs[0]]
    count, starts, *initial = loop.inputs
    if is_while:
        head, body.inputs[0] = starts, Var(BOOL, "going")
    else:
        if not starts.equals(True):
            before.append(Op("py::or_zero", [count, starts], [count := Var(INT)]))
        before.append(Op("py::range", [count], [head := Var(ANY)]))
    body.ops.append(Op("py::continue", body.outputs, []))
    loop.kind, loop.inputs, body.outputs = "py::loop", [head, *initial], []


def restore_loops(program: Program) -> None:
    for function in program.functions:
        readers = users(function.body)
        for block in list(function.body.nested()):
            ops: list[Op] = []
            for op in block.ops:
                if op.kind == "prim::Loop":
                    _as_python_loop(ops, op, readers)
                ops.append(op)
            block.ops = ops


def _lengths(count: Var) -> list[Op]:
    """The `len` calls on lists whose minimum is this count, as for `zip`. Empty if it is not."""
    shortest = count.made_by("prim::min")
    listed = shortest.inputs[0].made_by("prim::ListConstruct") if shortest else None
    counts = listed.inputs if listed else [count]
    lengths = [var.made_by("aten::len") for var in counts if not var.equals(_ENDLESS)]
    of_lists = [op for op in lengths if op and op.inputs[0].type.kind == "List"]
    return of_lists if len(of_lists) == len(lengths) else []


def _iterate_range(loop: Op, head: Op, readers: Readers) -> None:
    bounds, body = head.inputs[0].made_by("aten::__range_length"), loop.blocks[0]
    reads = readers[body.inputs[0]]
    derived = [op for op in reads if isinstance(op, Op) and op.kind == "aten::__derive_index"]
    if bounds is None or len(derived) != len(reads) or not set(derived) <= set(body.ops):
        return
    start, _, step = bounds.inputs
    if any(
        list(map(identity, op.inputs[1:])) != [identity(start), identity(step)] for op in derived
    ):
        return
    head.inputs = bounds.inputs[: 2 if step.equals(1) else 3]
    body.ops = [op for op in body.ops if op not in derived]
    body.inputs[0].hint = derived[0].outputs[0].hint if derived else ""
    substitute(body, {op.outputs[0]: body.inputs[0] for op in derived})


def _iterate_lists(program: Program, block: Block, loop: Op, head: Op, readers: Readers) -> None:
    body, measured = loop.blocks[0], _lengths(head.inputs[0])
    lists = [op.inputs[0] for op in measured]
    index, reads = body.inputs[0], body.ops[: len(lists)]
    wanted = [("aten::__getitem__", [identity(each), index]) for each in lists]
    if not lists or [(op.kind, list(map(identity, op.inputs))) for op in reads] != wanted:
        return
    # TorchScript reads the length once and Python at every step, so the lists must not change.
    if not set(measured) <= set(block.ops):
        return
    span = Block([], block.ops[min(map(block.ops.index, measured)) : block.ops.index(loop) + 1], [])
    if any(
        _may_be_same(changed, each, readers)
        for changed in changed_containers(program, span)
        for each in lists
    ):
        return
    numbered = len(readers[index]) > len(lists)
    if named := loop.source and re.match(r"\s*for (\w+),.* in enumerate\(", loop.source.text):
        index.hint = index.hint or named[1]
    items = [index] * numbered + [op.outputs[0] for op in reads]
    iteration = Iteration("py::iterate", lists, head.outputs, first_index=0 if numbered else None)
    block.ops[block.ops.index(head)] = iteration
    body.inputs[:1], body.ops = items, body.ops[len(lists) :]
    for item in items:
        item.op = None


def _may_be_same(changed: Var, iterated: Var, readers: Readers) -> bool:
    if identity(changed) == identity(iterated) or changed.type != iterated.type:
        return identity(changed) == identity(iterated)
    if changed.made_by("prim::ListConstruct"):
        source = (iterated.root or iterated).op
        is_older_or_new = source is None or source.kind == "prim::ListConstruct"
        return not is_older_or_new and changed in readers and _is_shared(changed, readers[changed])
    return not iterated.made_by("prim::ListConstruct") or _is_shared(iterated, readers[iterated])


def _is_shared(made: Var, reads: list[Op | Block]) -> bool:
    def keeps(user: Op | Block) -> bool:
        if isinstance(user, Block) or user.operator is None:
            return getattr(user, "kind", "") != "py::return"
        return bool(user.written) and made not in user.written

    return any(map(keeps, reads))


def restore_iteration(program: Program) -> None:
    for function in program.functions:
        readers = users(function.body)
        for block in list(function.body.nested()):
            for loop in block.ops:
                if (head := loop.head) is not None and head.kind == "py::range":
                    _iterate_range(loop, head, readers)
                    if len(head.inputs) == 1:
                        _iterate_lists(program, block, loop, head, readers)
