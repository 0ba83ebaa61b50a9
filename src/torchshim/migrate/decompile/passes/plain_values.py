"""Finds where Python's own tuples, strings and dict views will do, for `operators.plain`.

The spellings are right without this pass, only longer.
"""

from __future__ import annotations

from torchshim.migrate.decompile.editing import Replacements, rewrite, users
from torchshim.migrate.decompile.effects import changed_containers
from torchshim.migrate.decompile.ir import Block, Effect, Function, Op, Program, expression
from torchshim.migrate.decompile.operators import strings
from torchshim.migrate.decompile.operators.containers import DICT_VIEWS
from torchshim.migrate.decompile.passes.simplifying import drop_dead_code
from torchshim.migrate.decompile.passes.size_tuples import keep_sizes_as_tuples, loop_heads

_CUT_CHARACTERS = {"aten::__getitem__", "aten::slice", "aten::list", "prim::StringIndex"}
_STRIPS = {"aten::strip", "aten::lstrip", "aten::rstrip"}
_MAKE_TEXT = {"aten::str", "aten::format", "aten::percentFormat"}
_READ_AT_ONCE = {"aten::list", "aten::len", "aten::sorted"}
_MEMBERSHIP = {"aten::ne": "in", "aten::gt": "in", "aten::eq": "not in"}


def _is_on_text(op: Op) -> bool:
    return op.operator is not None and bool(op.inputs) and op.inputs[0].type.kind == "String"


def _may_cut_characters(op: Op) -> bool:
    texts = (var for var in op.inputs if isinstance(var.constant, str))
    if op.kind == "aten::chr" or not all(map(strings.is_whole_constant, texts)):
        return True
    if not _is_on_text(op):
        return False
    if op.kind in _STRIPS:
        return not strings.strips_whole(op)
    if op.kind == "aten::percentFormat":
        return "%c" in str(op.inputs[0].constant)
    if op.kind == "aten::split":
        return op.inputs[1].type.kind != "String"
    return op.kind in _CUT_CHARACTERS


def _restore_in(op: Op, _: Replacements) -> list[Op] | None:
    """TorchScript compiles `a in b` on strings to a search."""
    search = op.inputs[0].made_by("aten::find") if op.kind in _MEMBERSHIP else None
    if search is None or not op.inputs[1].equals(-1) or not strings.searches_all(search):
        return None
    operands = search.inputs[:2]
    test = f"_1 {_MEMBERSHIP[op.kind]} _0"
    if not strings.is_whole(search, operands[1]):
        test = f"bytewise(_1) {_MEMBERSHIP[op.kind]} bytewise(_0)"
    return [expression(test, operands, *op.outputs, effect=Effect.NONE, source=op.source)]


def _stays_unchanged(program: Program, block: Block, first: Op, last: Op) -> bool:
    """Whether the dict that `first` reads is still the same once `last` has run."""
    table, ops = first.inputs[0], block.ops[: block.ops.index(last) + 1]
    source = (table.root or table).op
    later = Block([], ops[ops.index(source) + 1 :] if source in ops else ops, [])
    newer = {op.outputs[0] for op in later.walk() if op.kind == "prim::DictConstruct"}
    changed = changed_containers(program, Block([], ops[ops.index(first) :], []))
    return all(var.type.kind != "Dict" or var in newer for var in changed)


def _view_dicts(program: Program, function: Function) -> None:
    """Writes `table.items()` for its copy in a list, where the copy is read once and at once."""
    readers, heads = users(function.body), loop_heads(function)
    for block in function.body.nested():
        for position, op in enumerate(block.ops):
            if op.kind not in DICT_VIEWS or op.inputs[0].type.kind != "Dict" or op.outputs[0].hint:
                continue
            reads = readers[op.outputs[0]]
            if len(reads) != 1 or not isinstance(reads[0], Op):
                continue
            last = reads[0] if reads[0].kind in _READ_AT_ONCE else heads.get(reads[0])
            if last in block.ops and _stays_unchanged(program, block, op, last):
                view = expression(DICT_VIEWS[op.kind], op.inputs, *op.outputs, source=op.source)
                block.ops[position] = view


def _prints_tensor(op: Op) -> bool:
    parts = (part for var in op.inputs for part in var.type.parts())
    return op.kind in _MAKE_TEXT and any(part.kind in ("Tensor", "Class") for part in parts)


def simplify_plain_values(program: Program) -> None:
    """Runs after every pass that adds a reader to a value."""
    ops = [op for function in program.functions for op in function.body.walk()]
    if not any(map(_may_cut_characters, ops)):
        for op in filter(_is_on_text, ops):
            op.attributes[strings.WHOLE] = True
    if any(map(_prints_tensor, ops)):
        program.notes.append("Tensors and objects in strings are written as Python writes them.")
    for function in program.functions:
        if rewrite(function.body, _restore_in) | keep_sizes_as_tuples(function):
            drop_dead_code(function.body)
        _view_dicts(program, function)
