"""Writes a whole program as `model.py`, and gathers the contents of `weights.pt`."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.analyses.equality import Equality
from torchshim.migrate.decompile.ir import Class, Function, Instance, Program
from torchshim.migrate.decompile.writing import calls
from torchshim.migrate.decompile.writing.assembly import assemble
from torchshim.migrate.decompile.writing.functions import Functions
from torchshim.migrate.decompile.writing.modules import Modules
from torchshim.migrate.decompile.writing.storage import Storage
from torchshim.migrate.decompile.writing.symbols import (
    Symbols,
    class_definition,
    function_definition,
    signature,
)
from torchshim.migrate.decompile.writing.values import Values

_DOCSTRING = """A model decompiled from TorchScript. `load()` gives it with its weights and state,
and `save(model)` stores those again. Both come after the model's own code.
`torchshim export FOLDER model.pt` compiles it to TorchScript again.
"""


def _mode_changes(
    module: Instance, inherited: bool, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], bool]]:
    """Each module whose training flag is not that of its parent."""
    if module.training != inherited:
        yield path, module.training
    for name, child in module.children.items():
        yield from _mode_changes(child, module.training, (*path, name))


class _Writer:
    def __init__(self, program: Program) -> None:
        self.root, self.equality, self.symbols = program.root, Equality(program), Symbols()
        self.values = Values(self.symbols, self.symbol)
        self.functions = Functions(program, self.values)
        self.storage = Storage(program.root, self.values)
        self.modules = Modules(program.root, self.equality, self.functions, self.storage)

    def symbol(self, thing: Function | Class) -> ast.Name:
        if isinstance(thing, Class):
            key = "class", self.equality.of_class(thing)
            return self.symbols.reference(key, thing.name, lambda id: self.script_class(thing, id))
        key = "function", self.equality.of_function(thing)
        return self.symbols.reference(
            key, thing.name, lambda id: [self.functions.define(thing, id)]
        )

    def script_class(self, cls: Class, identifier: str) -> list[ast.stmt]:
        methods, afterwards = self.functions.methods(cls, identifier)
        return [class_definition(identifier, None, methods), *afterwards]

    def construct(self) -> ast.stmt:
        model = syntax.verbatim("model")
        made = syntax.assign(syntax.clone(model), self.modules.recipe(self.root).written())
        ties = [] if self.modules.has_root_class else self.storage.ties(model)
        modes = [
            syntax.statement(
                f"_0.{'train' if training else 'eval'}()", calls.member(model, self.root.cls, path)
            )
            for path, training in _mode_changes(self.root, True)
        ]
        docstring = ast.Expr(ast.Constant("The model with initial weights, which `load` replaces."))
        body = [docstring, made, *ties, *modes, syntax.statement("return _0", model)]
        return function_definition("construct", signature([]), body, syntax.template("nn.Module"))


def write_model(program: Program, imports: Sequence[str]) -> tuple[ast.Module, dict[str, Any]]:
    writer = _Writer(program)
    construct, storage = writer.construct(), writer.storage
    code, names = assemble(_DOCSTRING, writer.symbols, construct, imports, storage.has_objects)
    storage.name_classes(names)
    return code, storage.weights
