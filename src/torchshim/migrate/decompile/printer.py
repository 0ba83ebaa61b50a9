"""The IR as text, for a developer to read."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator

from torchshim.migrate.decompile.ir import Block, Program, Var


def printed(program: Program) -> str:
    numbers: dict[Var, int] = {}

    def name(var: Var) -> str:
        if var.root is not None:
            return ".".join([name(var.root), *var.path])
        number = None if var.is_constant else numbers.setdefault(var, len(numbers))
        return reprlib.repr(var.constant) if number is None else f"%{var.hint}.{number}"

    def lines(title: str, block: Block, indent: str) -> Iterator[str]:
        yield f"{indent}{title}({', '.join(map(name, block.inputs))}):"
        for op in block.ops:
            results = ", ".join(f"{name(var)}: {var.type.kind}" for var in op.outputs)
            settings = [each for each in op.settings if each] or ""
            yield f"{indent}  {results} = {op.kind}{settings}({', '.join(map(name, op.inputs))})"
            yield from (line for inner in op.blocks for line in lines("", inner, f"{indent}    "))
        yield f"{indent}  -> {', '.join(map(name, block.outputs))}"

    return "\n".join(t for f in program.functions for t in lines(f.qualified_name, f.body, ""))
