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
from torchshim.migrate.decompile.writing.symbols import Symbols, class_definition
from torchshim.migrate.decompile.writing.values import Values

_DOCSTRING = "A model decompiled from TorchScript. `load()` gives it with its weights and state."
_BUILD = '''
def build(weights: dict[str, Any]) -> nn.Module:
    """The constructors make only placeholders. This puts the real tensors in their place."""
    with torch.device("meta"):
        pass
    for name, value in weights.items():
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, value)
'''
_LOAD = '''
def load(device: torch.device | str | None = None) -> nn.Module:
    """The model, on `device` or else where it was saved."""
    path = Path(__file__).with_name("weights.pt")
    return build(torch.load(path, map_location=device, weights_only=True))
'''


def _own_function(text: str) -> ast.FunctionDef:
    definition = syntax.statement(text)
    assert isinstance(definition, ast.FunctionDef)
    names = [node for node in ast.walk(definition) if isinstance(node, ast.Name)]
    own = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    own |= {"model", *(argument.arg for argument in definition.args.args)}
    for node in names:
        if node.id in own:
            node.id = syntax.verbatim(node.id).id
    return definition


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

    def symbol(self, thing: Function | Class) -> ast.expr:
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

    def build(self) -> ast.stmt:
        model = syntax.verbatim("model")
        definition = _own_function(_BUILD)
        docstring, construction, filling = definition.body
        assert isinstance(construction, ast.With)
        construction.body = [
            syntax.assign(syntax.clone(model), self.modules.recipe(self.root).written())
        ]
        ties = [] if self.modules.has_root_class else self.storage.ties(model)
        revival = [
            syntax.statement("_0 = revived(_0)", syntax.verbatim("weights"))
        ] * self.storage.has_natives
        assignments = self.storage.assignments
        copy = [syntax.statement("_0 = dict(_0)", syntax.verbatim("weights"))] * (
            bool(assignments) and not revival
        )
        modes = [
            syntax.statement(
                f"_0.{'train' if training else 'eval'}()", calls.member(model, self.root.cls, path)
            )
            for path, training in _mode_changes(self.root, True)
        ]
        result = syntax.statement("return _0", model)
        definition.body = [
            docstring,
            construction,
            *ties,
            *revival,
            *copy,
            *assignments,
            filling,
            *modes,
            result,
        ]
        return definition


def write_model(program: Program, imports: Sequence[str]) -> tuple[ast.Module, dict[str, Any]]:
    writer = _Writer(program)
    closing = [writer.build(), _own_function(_LOAD)]
    return assemble(_DOCSTRING, writer.symbols, closing, imports), writer.storage.weights
