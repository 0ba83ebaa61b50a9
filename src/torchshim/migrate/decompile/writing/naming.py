"""Gives locals their final names. Two share one where they are never needed at the same time."""

from __future__ import annotations

import ast
import collections
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.ir import Type
from torchshim.migrate.decompile.names import Names, identifier_from, numbered
from torchshim.migrate.decompile.writing.declarations import is_wide
from torchshim.migrate.decompile.writing.draft import (
    Draft,
    all_statements,
    assigned,
    local_names,
    parts,
)
from torchshim.migrate.decompile.writing.liveness import Liveness

_GENERIC = {"x", "input", "inputs", "out", "output", "h", "y", "hidden_states", "features"}
_BY_KIND = {
    "Tensor": "x",
    "Int": "n",
    "Float": "value",
    "Bool": "flag",
    "String": "text",
    "List": "items",
    "Dict": "table",
    "Tuple": "result",
}
_MOST_TRIED = 8


@dataclass(eq=False)
class _Variable:
    """Locals that will have one name."""

    members: set[str]
    conflicts: set[str]
    hint: str
    name: str
    is_alone: bool
    types: set[Type]

    def can_join(self, other: _Variable) -> bool:
        return not (self.is_alone or other.is_alone) and self.members.isdisjoint(other.conflicts)

    def can_share(self, other: _Variable) -> bool:
        """TorchScript would convert a value to the type that its name had before, or reject it."""
        is_alike = len(self.types | other.types) == 1 and not any(map(is_wide, self.types))
        return is_alike and self.can_join(other)

    def join(self, other: _Variable) -> None:
        self.members |= other.members
        self.conflicts |= other.conflicts
        self.types |= other.types
        self.hint, self.name = self.hint or other.hint, self.name or other.name


def _copies(statement: ast.stmt) -> list[tuple[str, str]]:
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(sources)):
            pairs = list(zip(targets, sources, strict=True))
        case ast.Assign([target], source):
            pairs = [(target, source)]
        case _:
            pairs = []
    named = ((a.id, b.id) for a, b in pairs if isinstance(a, ast.Name) and isinstance(b, ast.Name))
    return [(a, b) for a, b in named if b[0] == "%"]


def _in_reading_order(node: ast.AST, wanted: list[ast.Name]) -> Iterator[ast.Name]:
    """The wanted names in source order, without the first parameter, usually `self`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Name) and child in wanted and child.id != "%0":
            yield child
        yield from _in_reading_order(child, wanted)


def _is_reshaped(statement: ast.stmt) -> bool:
    """Whether its value is made from its first operand by methods and arithmetic alone."""
    value = getattr(statement, "value", None)
    while True:
        match value:
            case ast.Call(ast.Attribute(inner)) | ast.BinOp(inner) | ast.Subscript(inner):
                value = inner
            case _:
                return isinstance(value, ast.Name) and value.id[0] == "%" and value.id != "%0"


def _suggestions(statements: list[ast.stmt], draft: Draft) -> dict[str, str]:
    """A name for each local: the author's, that of the value which it updates, or a description."""
    names = {key: local.hint for key, local in draft.locals.items() if local.hint}
    for statement in all_statements(statements):
        written, read = parts(statement)
        for target in (name.id for name in written if name.id not in names):
            local = draft.locals[target]
            first = next((name.id for name in _in_reading_order(statement, read)), None)
            updates = (
                first
                and draft.locals[first].kind == local.kind == "Tensor"
                and draft.reads[first] == 1
            )
            inherited = names.get(first or "", "") if updates and assigned(statement) else ""
            if inherited not in _GENERIC and not _is_reshaped(statement):
                inherited = ""
            is_loop_index = isinstance(statement, ast.For) and local.kind == "Int"
            described = "i" if is_loop_index else _BY_KIND.get(local.kind, "value")
            if inherited in _GENERIC or not local.fallback:
                names[target] = inherited or described
            else:
                names[target] = (
                    local.fallback.strip("_") if not local.fallback.isdigit() else described
                )
    return names


def _variables(statements: list[ast.stmt], draft: Draft) -> dict[str, _Variable]:
    """Merges the two sides of each copy, unless they conflict or the author named them apart."""
    conflicts = Liveness(statements, [key for key, local in draft.locals.items() if local.fixed])
    variables = {
        key: _Variable(
            {key}, conflicts.of[key], local.hint, local.fixed, key in conflicts.alone, {local.type}
        )
        for key, local in draft.locals.items()
    }
    for target, source in (pair for each in all_statements(statements) for pair in _copies(each)):
        first, second = sorted(
            (variables[target], variables[source]), key=lambda v: -len(v.members)
        )
        agree = not (first.hint and second.hint) or first.hint == second.hint
        is_carried = draft.locals[target].is_merged and not (first.name and second.name)
        if (
            first is not second
            and (target, source) not in draft.apart
            and (agree or (is_carried and draft.is_traced))
            and first.can_join(second)
        ):
            first.join(second)
            variables.update(dict.fromkeys(second.members, first))
    return variables


def name_locals(function: ast.FunctionDef, draft: Draft, reserved: set[str]) -> None:
    variables, suggestions = _variables(function.body, draft), _suggestions(function.body, draft)
    present = local_names(function)
    appearances = collections.Counter(variables[name.id] for name in present)
    owners = {variable.name: variable for variable in variables.values() if variable.name}
    names = Names([*owners, *reserved])
    for key, variable in variables.items():
        if variable.name or variable not in appearances:
            continue
        if not any(draft.reads[member] for member in variable.members) and "_" not in names.taken:
            variable.name = "_"
            continue
        stem = identifier_from(
            variable.hint or suggestions.get(key) or _BY_KIND.get(draft.locals[key].kind, "value")
        )
        stem = f"{stem}_" if stem in reserved or stem in ("l", "O", "I", "self") else stem
        # An earlier variable's name will do if the two are never needed at once.
        usual = (numbered(stem, number) for number in range(1, _MOST_TRIED + 1))
        tried = itertools.takewhile(names.taken.__contains__, usual)
        shared = (
            name for name in tried if name not in reserved and variable.can_share(owners[name])
        )
        variable.name = name = next(shared, None) or names.new(stem)
        owners.setdefault(name, variable).join(variable)
    for node in present:
        draft.kinds[node] = draft.locals[node.id].kind
        node.id = syntax.verbatim(variables[node.id].name).id
