"""Drops the code that `model.py` will not hold: that of stock layers, and what only they call."""

from __future__ import annotations

from torchshim.migrate.decompile.ir import Function, Program


def drop_stock_code(program: Program) -> None:
    modules = program.root.named_modules(into_layers=False)
    written = {module.cls for _, module in modules if module.layer is None}
    for _, module in program.root.named_modules():
        if module.cls not in written:
            module.cls.methods = {}


def drop_uncalled_functions(program: Program) -> None:
    pending = [method for cls in program.classes for method in cls.methods.values()]
    called: set[Function] = set()
    while pending:
        for op in pending.pop().body.walk():
            if op.kind == "prim::CallFunction" and op.attributes["function"] not in called:
                called.add(op.attributes["function"])
                pending.append(op.attributes["function"])
    program.free_functions = [each for each in program.free_functions if each in called]
