"""Adds the type annotations without which torch could not compile the code again.

Its compiler takes `[]` for a list of tensors, and gives a variable the type of its first value.
"""

from __future__ import annotations

import ast
from collections.abc import Callable

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.ir import STRING, TENSOR, Class, Op, Type
from torchshim.migrate.decompile.names import Names
from torchshim.migrate.decompile.writing.draft import Draft, all_statements, assigned_names, bodies

Annotate = Callable[[Type], ast.expr]
_WIDE = ("Optional", "Union", "Any", "Number")
_DECLARED = (*_WIDE, "List", "Dict")
_GIVE_ANY_NUMBER = ("prim::tolist", "aten::IntImplicit")
_MAKE_CONTAINERS = ("prim::ListConstruct", "prim::DictConstruct", "aten::dict")


def is_wide(type: Type) -> bool:
    """Whether the compiler might infer a narrower type from a value, as for an optional."""
    return any(part.kind in _WIDE for part in type.parts())


def is_ambiguous(type: Type, is_empty: bool) -> bool:
    """Whether a list or dict that is written out does not show its type."""
    return type.items not in ((TENSOR,), (STRING, TENSOR)) if is_empty else is_wide(type)


def needs_declaration(op: Op) -> bool:
    is_container = op.kind in _MAKE_CONTAINERS
    return op.kind in _GIVE_ANY_NUMBER or (
        is_container and is_ambiguous(op.outputs[0].type, not op.inputs)
    )


def _is_generated(type: Type) -> bool:
    """Whether it is a named tuple or a script class."""
    return not type.cls.is_native if type.cls else type.kind == "Tuple" and bool(type.fields)


def attribute_declarations(cls: Class, annotate: Annotate) -> list[ast.stmt]:
    """Annotations for attributes whose value, such as an empty list, may not show its type."""
    return [
        ast.AnnAssign(syntax.verbatim(name), annotate(member.type), None, 1)
        for name, member in cls.members.items()
        if member.role != "module" and syntax.is_plain_name(name)
        if any(part.kind in _DECLARED or _is_generated(part) for part in member.type.parts())
    ]


def _assigned_inside(statements: list[ast.stmt]) -> set[str]:
    inner = (body for statement in statements for body in bodies(statement))
    return {
        name for body in inner for each in all_statements(body) for name in assigned_names(each)
    }


def _defined_by(statement: ast.stmt) -> set[str]:
    """The names that a statement defines. In TorchScript, those from a loop do not outlive it."""
    if isinstance(statement, (ast.For, ast.While)):
        return set()
    inner = (name for body in bodies(statement) for each in body for name in _defined_by(each))
    return assigned_names(statement).union(inner)


def declare_types(function: ast.FunctionDef, draft: Draft, annotate: Annotate) -> None:
    found = (getattr(node, "id", "") or getattr(node, "arg", "") for node in ast.walk(function))
    names = Names(name.removeprefix("=") for name in found if name)

    def declared(statement: ast.stmt, later: list[ast.stmt], outer: set[str]) -> list[ast.stmt]:
        if not isinstance(statement, ast.Assign):
            return [statement]
        (target,), value = statement.targets, statement.value
        name, type = getattr(target, "id", ""), draft.declared.get(value)
        if type is None and (wider := draft.widened.get(statement)):
            # The compiler itself joins `None` and a value at the end of a branch.
            is_joined = wider.kind == "Optional" and not is_wide(wider.items[0])
            if not name or name in _assigned_inside(later) or not (is_joined or name in outer):
                type = wider
        if type is None:
            return [statement]
        if name not in outer:
            return [ast.AnnAssign(target, annotate(type), value, int(bool(name)))]  # type: ignore[call-overload]
        # A variable of an enclosing block cannot be declared again.
        helper = syntax.verbatim(names.new(f"new_{name.removeprefix('=')}"))
        made = ast.AnnAssign(helper, annotate(type), value, 1)
        return [made, syntax.assign(target, syntax.clone(helper))]

    def visit(statements: list[ast.stmt], outer: set[str], own: set[str]) -> None:
        result = []
        for index, statement in enumerate(statements):
            for body in bodies(statement):
                visit(body, outer | own, assigned_names(statement))
            result += declared(statement, statements[index + 1 :], outer)
            own = own | _defined_by(statement)
        statements[:] = result

    if draft.declared or draft.widened:
        parameters = (*function.args.args, *function.args.kwonlyargs)
        visit(function.body, set(), {syntax.verbatim(each.arg).id for each in parameters})
