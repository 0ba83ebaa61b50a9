"""Drops the flags with which a model only remembers that it has warned.

A program never warns, and such a flag would be state that its caller has to carry.
"""

from __future__ import annotations

from torchshim.migrate.decompile.ir import Op, Program
from torchshim.migrate.decompile.ir_edits import users

ONLY_TALK = ("prim::Print", "aten::warn")


def _flag_of(branch: Op) -> list[Op]:
    """The operators that read and set the flag, if it is `if not self.flag: warn, and set it`."""
    if branch.kind != "prim::If" or branch.outputs:
        return []
    negation = branch.inputs[0].made_by("aten::__not__")
    read = (negation or branch).inputs[0].made_by("prim::GetAttr")
    stores = [op for block in branch.blocks for op in block.ops if op.kind not in ONLY_TALK]
    if read is None or any(op.kind != "prim::SetAttr" or op.name != read.name for op in stores):
        return []
    return [read, *([negation] if negation else []), branch, *stores]


def drop_flags(program: Program) -> None:
    for function in program.functions:
        for ops in filter(None, map(_flag_of, list(function.body.walk()))):
            read, readers = ops[0], users(function.body)
            namesakes = (op for op in program.ops if op.name == read.name)
            is_private = all(op in ops for op in namesakes) and all(
                reader in ops for op in ops for var in op.outputs for reader in readers[var]
            )
            for block in function.body.nested() if is_private else ():
                block.ops = [op for op in block.ops if op not in ops]
