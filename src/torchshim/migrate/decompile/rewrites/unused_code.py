"""Drops the code that will not be written."""

from __future__ import annotations

from torchshim.migrate.decompile.analyses.call_graph import called_from
from torchshim.migrate.decompile.ir import Function, Program


def _keep_only(program: Program, entries: list[Function]) -> None:
    needed = called_from(program, (entry.body for entry in entries)).union(entries)
    for cls in program.classes:
        cls.methods = {name: each for name, each in cls.methods.items() if each in needed}
    program.free_functions = [each for each in program.free_functions if each in needed]


def drop_unused_code(program: Program) -> None:
    """Drops the code of stock layers, and the functions that no method calls."""
    modules = program.root.named_modules(into_layers=False)
    written = {module.cls for _, module in modules if module.layer is None}
    for _, module in program.root.named_modules():
        if module.cls not in written:
            module.cls.methods = {}
    _keep_only(program, [function for function in program.functions if function.owner])


def drop_other_methods(program: Program) -> None:
    """For an export, drops the methods that it never calls, so they cannot cause a refusal."""
    if program.exported_method is None:
        return
    root = program.root.cls
    names = [program.exported_method, *(name for _, name in root.hooks)]
    # Python calls these implicitly: an object's `__lt__` and so on, and a Sequential's layers.
    implicit = [
        function
        for cls in program.classes
        for name, function in cls.methods.items()
        if cls is not root and (name == "forward" or not cls.is_module)
    ]
    _keep_only(program, [*(root.methods[n] for n in names if n in root.methods), *implicit])
