"""Drops the code that `model.py` will not hold: that of stock layers, and what only they call."""

from __future__ import annotations

from torchshim.migrate.decompile.analyses.call_graph import called_from
from torchshim.migrate.decompile.ir import Program


def drop_stock_code(program: Program) -> None:
    modules = program.root.named_modules(into_layers=False)
    written = {module.cls for _, module in modules if module.layer is None}
    for _, module in program.root.named_modules():
        if module.cls not in written:
            module.cls.methods = {}


def drop_uncalled_functions(program: Program) -> None:
    called = called_from(program, (m.body for cls in program.classes for m in cls.methods.values()))
    program.free_functions = [each for each in program.free_functions if each in called]
