"""Puts the definitions into one file: final names, imports, and the functions that they rely on."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchshim.migrate.decompile import persistence, scaffolding, support, syntax
from torchshim.migrate.decompile.names import Names
from torchshim.migrate.decompile.writing.symbols import Symbols

_MODULES = ("cmath", "copy", "gc", "math", "os", "shutil", "sys", "tempfile", "torch", "warnings")
_IMPORTS = {
    **{module: f"import {module}" for module in _MODULES},
    "ModuleType": "from types import ModuleType",
    "OrderedDict": "from collections import OrderedDict",
    "Callable": "from collections.abc import Callable",
    "Enum": "from enum import Enum",
    "Path": "from pathlib import Path",
    "Any": "from typing import Any",
    "NamedTuple": "from typing import NamedTuple",
    "F": "import torch.nn.functional as F",
    "Tensor": "from torch import Tensor",
    "nn": "from torch import nn",
}
_OBJECT_CODEC = ("rebuilt", "packed", "unpacked")


@functools.cache
def _library() -> dict[str, ast.stmt]:
    """What may be copied into `model.py`, by name."""
    found: dict[str, ast.stmt] = {}
    for module in (scaffolding, support):
        for statement in ast.parse(inspect.getsource(module)).body:
            match statement:
                case ast.FunctionDef(name) | ast.Assign([ast.Name(name)]):
                    found[name] = statement
    return found


def _names(statements: Sequence[ast.AST]) -> Iterator[ast.Name]:
    return (node for each in statements for node in ast.walk(each) if isinstance(node, ast.Name))


def _with_library(statements: list[ast.stmt]) -> list[ast.stmt]:
    library, needed, pending = _library(), set[str](), list(statements)
    while pending:
        fresh = {node.id for node in _names([pending.pop()])} & (library.keys() - needed)
        needed |= fresh
        pending += [library[name] for name in fresh]
    return [syntax.clone(library[name]) for name in library if name in needed]


def _is_for_objects(node: ast.AST) -> bool:
    """Whether it is a function that only objects need, or a statement that calls one."""
    if isinstance(node, ast.Assign):
        return any(name.id in _OBJECT_CODEC for name in _names([node]))
    return isinstance(node, ast.FunctionDef) and node.name in _OBJECT_CODEC


class _Ending(NamedTuple):
    text: str
    defined: set[str]
    used: set[str]


@functools.cache
def _ending(has_objects: bool) -> _Ending:
    """`load` and `save`, as text, so that the steps that follow need not walk through them."""
    source = re.sub(r" +# type: .*", "", inspect.getsource(persistence))
    module, lines = ast.parse(source), dict(enumerate(source.splitlines(), 1))
    first = next(each.lineno for each in module.body if isinstance(each, ast.FunctionDef))
    left_out = set(range(first))
    for node in ast.walk(module):
        if isinstance(node, ast.stmt) and not has_objects and _is_for_objects(node):
            left_out.update(range(node.lineno, (node.end_lineno or 0) + 1))
    text = "\n".join(line for number, line in lines.items() if number not in left_out)
    functions = [each for each in ast.parse(text).body if isinstance(each, ast.FunctionDef)]
    return _Ending(text, {each.name for each in functions}, {n.id for n in _names(functions)})


def _shadowed(statements: list[ast.stmt]) -> dict[str, set[str]]:
    """For each global, the local names of the scopes that mention it."""
    found: dict[str, set[str]] = {}
    for scope in (node for each in statements for node in ast.walk(each)):
        if isinstance(scope, ast.FunctionDef):
            names = {node.id for node in _names(scope.body)}
            local = {name[1:] for name in names if name[0] == "="}
            local |= {argument.arg for argument in scope.args.args + scope.args.kwonlyargs}
            for name in (name for name in names if name[0] != "="):
                found.setdefault(name, set()).update(local)
    return found


def _declares_attributes(statements: list[ast.stmt]) -> bool:
    classes = (each for each in statements if isinstance(each, ast.ClassDef))
    return any(isinstance(line, ast.AnnAssign) for cls in classes for line in cls.body)


def _quote_early_annotations(statements: list[ast.stmt]) -> None:
    """Quotes annotations that name a later class, a C++ class, or a name that a method hides."""
    undefined = {each.name for each in statements if isinstance(each, ast.ClassDef)}
    for statement in statements:
        members = statement.body if isinstance(statement, ast.ClassDef) else []
        hidden = undefined | {each.name for each in members if isinstance(each, ast.FunctionDef)}
        for node in ast.walk(statement):
            field = "returns" if isinstance(node, ast.FunctionDef) else "annotation"
            if annotation := getattr(node, field, None):
                text = ast.unparse(annotation)
                if "torch.classes." in text or any(n.id in hidden for n in _names([annotation])):
                    setattr(node, field, ast.Constant(text))
        undefined.discard(getattr(statement, "name", ""))


def _alias(name: str, alias: str) -> ast.stmt:
    return syntax.assign(syntax.name(alias), syntax.name(name))


def assemble(
    docstring: str, symbols: Symbols, construct: ast.stmt, imports: Sequence[str], has_objects: bool
) -> tuple[ast.Module, dict[str, str]]:
    """Returns the file's syntax tree, and the final name of each symbol by its id."""
    own = [*(each for symbol in symbols.defined.values() for each in symbol.statements), construct]
    copied, shadowed = _with_library(own), _shadowed(own)
    ending = _ending(has_objects)
    used = {node.id for node in _names([*own, *copied])} | ending.used
    names = Names([*vars(builtins), *_IMPORTS, *_library(), "annotations", "construct"])
    names.taken.update(ending.defined)
    names.taken.update(package.partition(".")[0] for package in imports)
    renamed, aliases = {}, []
    for identifier, symbol in symbols.defined.items():
        renamed[identifier] = names.new(symbol.wanted_name, shadowed.get(identifier, ()))
    for name, local in sorted(shadowed.items()):
        if name in local:
            renamed[name] = names.new(f"{name}_", local)
            aliases.append(_alias(name, renamed[name]))
    for node in (node for each in own for node in ast.walk(each)):
        if isinstance(node, ast.Name):
            node.id = renamed.get(node.id, node.id)
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)) and node.name[0] == "@":
            node.name = renamed[node.name]
    for node in _names(own):
        node.id = node.id.removeprefix("=")
    # Torch's compiler cannot read an attribute's type from a string, so
    # `from __future__ import annotations` is left out if any attribute is declared.
    if has_declarations := _declares_attributes(own):
        _quote_early_annotations(own)
    heading = [
        ast.Expr(ast.Constant(docstring)),
        *[syntax.statement("from __future__ import annotations")] * (not has_declarations),
        *(syntax.statement(text) for name, text in _IMPORTS.items() if name in used),
        *(ast.Import([ast.alias(package)]) for package in imports if package != "torch"),
    ]
    code = ast.Module([*heading, *copied, *aliases, *own, ast.Expr(syntax.name(ending.text))], [])
    return ast.fix_missing_locations(code), renamed
