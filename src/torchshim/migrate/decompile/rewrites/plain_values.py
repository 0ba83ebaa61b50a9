"""Finds where Python's own tuples, strings and dict views will do, for `operators.plain`.

Without this pass, the generated code is correct but longer.
"""

from __future__ import annotations

from torchshim.migrate.decompile.analyses.effects import changed_containers
from torchshim.migrate.decompile.ir import Block, Function, Op, Program
from torchshim.migrate.decompile.ir_edits import Replacements, rewrite, users
from torchshim.migrate.decompile.operators import strings
from torchshim.migrate.decompile.operators.containers import DICT_VIEWS
from torchshim.migrate.decompile.rewrites.simplification import drop_dead_code
from torchshim.migrate.decompile.rewrites.tuples import keep_tuples

_CUT_CHARACTERS = {"aten::__getitem__", "aten::slice", "aten::list", "prim::StringIndex"}
_STRIPS = {"aten::strip", "aten::lstrip", "aten::rstrip"}
_MAKE_TEXT = {"aten::str", "aten::format", "aten::percentFormat"}
_READ_AT_ONCE = {"aten::list", "aten::len", "aten::sorted"}
_MEMBERSHIP = {"aten::ne": "py::in", "aten::gt": "py::in", "aten::eq": "py::not_in"}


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
    test = Op(_MEMBERSHIP[op.kind], search.inputs[:2], op.outputs, source=op.source)
    test.has_whole_characters = strings.is_whole(search, search.inputs[1])
    return [test]


def _stays_unchanged(program: Program, block: Block, first: Op, last: Op) -> bool:
    """Whether the dict that `first` reads is still the same once `last` has run."""
    table, ops = first.inputs[0], block.ops[: block.ops.index(last) + 1]
    source = (table.root or table).op
    later = Block([], ops[ops.index(source) + 1 :] if source in ops else ops, [])
    newer = {op.outputs[0] for op in later.walk() if op.kind == "prim::DictConstruct"}
    changed = changed_containers(program, Block([], ops[ops.index(first) :], []))
    return all(var.type.kind != "Dict" or var in newer for var in changed)


def _view_dicts(program: Program, function: Function) -> None:
    """Writes `table.items()` for `list(table.items())`, if read once before the dict changes."""
    readers, loops = users(function.body), {op.head: op for op in function.body.walk()}
    for block in function.body.nested():
        for op in block.ops:
            if op.kind not in DICT_VIEWS or op.inputs[0].type.kind != "Dict":
                continue
            op.is_only_read, reads = False, readers[op.outputs[0]]
            if len(reads) == 1 and isinstance(reads[0], Op) and not op.outputs[0].hint:
                last = reads[0] if reads[0].kind in _READ_AT_ONCE else loops.get(reads[0])
                if last in block.ops:
                    op.is_only_read = _stays_unchanged(program, block, op, last)


def _prints_tensor(op: Op) -> bool:
    parts = (part for var in op.inputs for part in var.type.parts())
    return op.kind in _MAKE_TEXT and any(part.kind in ("Tensor", "Class") for part in parts)


def simplify_plain_values(program: Program) -> None:
    ops = list(program.ops)
    if not any(map(_may_cut_characters, ops)):
        for op in filter(_is_on_text, ops):
            op.has_whole_characters = True
    if any(map(_prints_tensor, ops)):
        program.notes.append("Tensors and objects in strings are written as Python writes them.")
    for function in program.functions:
        if rewrite(function.body, _restore_in) | keep_tuples(function):
            drop_dead_code(function.body)
        _view_dicts(program, function)
