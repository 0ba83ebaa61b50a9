"""Turns statements into the expressions that they were: `and`, `or`, `if` and comprehensions."""

from __future__ import annotations

import ast

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.writing.declarations import is_wide
from torchshim.migrate.decompile.writing.draft import (
    Draft,
    all_statements,
    assigned,
    bodies,
    local_names,
    parts,
)
from torchshim.migrate.decompile.writing.folding import Folder

_WIDEST_CHOICE = 44
_OPPOSITES: dict[type[ast.cmpop], type[ast.cmpop]] = {
    ast.Eq: ast.NotEq,
    ast.Is: ast.IsNot,
    ast.In: ast.NotIn,
}
_ORDERED_OPPOSITES: dict[type[ast.cmpop], type[ast.cmpop]] = {ast.Lt: ast.GtE, ast.Gt: ast.LtE}
_OPPOSITES |= {b: a for a, b in _OPPOSITES.items()}
_ORDERED_OPPOSITES |= {b: a for a, b in _ORDERED_OPPOSITES.items()}


def negated(test: ast.expr, draft: Draft) -> ast.expr:
    """The negation of a bool expression. It may change `test` in place."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return operand
        case ast.Compare(_, [comparison]):
            known = _OPPOSITES | (_ORDERED_OPPOSITES if test in draft.ordered else {})
            if type(comparison) in known:
                test.ops = [known[type(comparison)]()]
                return test
    return ast.UnaryOp(ast.Not(), test)


def joined(operator: ast.boolop, *operands: ast.expr) -> ast.expr:
    values = [
        value
        for operand in operands
        for value in (
            operand.values
            if isinstance(operand, ast.BoolOp) and type(operand.op) is type(operator)
            else [operand]
        )
    ]
    return ast.BoolOp(operator, values)


def _logical(test: ast.expr, then: ast.expr, otherwise: ast.expr, draft: Draft) -> ast.expr | None:
    match then, otherwise:
        case ast.Constant(True), ast.Constant(False):
            return test
        case ast.Constant(False), ast.Constant(True):
            return negated(test, draft)
        case _, ast.Constant(False):
            return joined(ast.And(), test, then)
        case ast.Constant(True), _:
            return joined(ast.Or(), test, otherwise)
        case ast.Constant(False), _:
            return joined(ast.And(), negated(test, draft), otherwise)
        case _, ast.Constant(True):
            return joined(ast.Or(), negated(test, draft), then)
    return None


def _choice(statement: ast.stmt, folder: Folder) -> ast.stmt | None:
    """One assignment for a branch that only chooses a value."""
    draft = folder.draft
    match statement:
        case ast.If(test, [ast.Assign(_, then) as first], [ast.Assign(_, otherwise) as second]):
            name = assigned(first)
        case _:
            return None
    if name is None or name != assigned(second) or first in draft.barriers:
        return None
    local = draft.locals[name]
    is_widened = local.kind != "Optional" and (first in draft.widened or second in draft.widened)
    if is_widened or then in draft.declared or otherwise in draft.declared:
        return None
    value = _logical(test, then, otherwise, draft) if local.kind == "Bool" else None
    # `if flag: x = f(x)` reads better as it is.
    updates = any(
        isinstance(side, ast.Name)
        and side.id in draft.locals
        and draft.locals[side.id].hint == local.hint
        for side in (then, otherwise)
    )
    if (
        value is None
        and not updates
        and folder.width(then) + folder.width(otherwise) <= _WIDEST_CHOICE
    ):
        value = ast.IfExp(test, then, otherwise)
    if value is None:
        return None
    local.is_merged = False
    chosen = syntax.assign(syntax.name(name), value)
    draft.effects[chosen] = draft.effect(statement)
    return chosen


def _comprehension(loop: ast.stmt, folder: Folder) -> ast.stmt | None:
    """A comprehension for a loop that only fills a new, untouched container.

    One that skips items stays a loop, since TorchScript has no comprehension with an `if`.
    """
    if not isinstance(loop, ast.For):
        return None
    body = [each for each in loop.body if not isinstance(each, ast.Continue)]
    generators = [ast.comprehension(loop.target, loop.iter, [], 0)]
    made: ast.expr
    match body:
        case [ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [item]))]:
            made = ast.ListComp(item, generators)
        case [
            ast.Assign([ast.Subscript(ast.Name(name), ast.Name() | ast.Constant() as key)], item)
        ]:
            made = ast.DictComp(key, item, generators)
        case _:
            return None
    earlier = [each for each in folder.statements[-8:] if each is not None]
    while earlier and assigned(earlier[-1]) != name:
        if any(each.id == name for each in local_names(earlier.pop())):
            return None
    empty = "[]" if isinstance(made, ast.ListComp) else "{}"
    start = earlier[-1] if earlier else None
    if (
        not isinstance(start, ast.Assign)
        or ast.unparse(start.value) != empty
        or folder.draft.locals[name].is_merged
    ):
        return None
    if any(each.id == name for each in local_names(made)):
        return None
    folder.statements[len(folder.statements) - 1 - folder.statements[::-1].index(start)] = None
    folder.draft.reads[name] -= 1
    if is_wide(type := folder.draft.locals[name].type):
        folder.draft.declared[made] = type
    return syntax.assign(syntax.name(name), made)


def _unpack_in_target(loop: ast.stmt, draft: Draft) -> None:
    """Writes `for key, value in pairs`."""
    match loop:
        case ast.For(
            ast.Name(item), _, [ast.Assign([ast.Tuple() as target], ast.Name(source)), *_]
        ):
            if item == source and draft.reads[item] == 1:
                loop.target = target
                del loop.body[0]


def _update_in_place(statements: list[ast.stmt], draft: Draft) -> list[ast.stmt]:
    """Writes `self.total += x` for reading the attribute, changing it and storing it again."""
    tidy: list[ast.stmt] = []
    for statement in statements:
        tidy.append(statement)
        match tidy[-3:]:
            case [
                ast.Assign([ast.Name(name)], ast.Attribute() as place),
                ast.AugAssign(ast.Name(changed)) as update,
                ast.Assign([target], ast.Name(stored)),
            ] if (
                name == changed == stored
                and draft.reads[name] == 2
                and ast.dump(place) == ast.dump(target)
            ):
                update.target = place
                tidy[-3:] = [update]
    return tidy


def _shorter(node: object, draft: Draft) -> ast.expr | None:
    match node:
        case ast.UnaryOp(ast.Not(), ast.Compare() as comparison):
            return negated(comparison, draft)
        case ast.Call(ast.Name("dict"), [ast.ListComp(ast.Tuple([key, value]), generators)]):
            return ast.DictComp(key, value, generators)
        case ast.ListComp(ast.Name(item), [ast.comprehension(ast.Name(target), source, [])]):
            if item == target and node not in draft.declared:
                return syntax.call(syntax.name("list"), [source])
    return None


def _shorten(statement: ast.stmt, draft: Draft) -> None:
    for node in ast.walk(statement):
        for field, part in ast.iter_fields(node):
            for index, item in enumerate(part if isinstance(part, list) else [part]):
                if (shorter := _shorter(item, draft)) is None:
                    continue
                if isinstance(part, list):
                    part[index] = shorter
                else:
                    setattr(node, field, shorter)


def _store_when_unpacking(statements: list[ast.stmt], draft: Draft) -> list[ast.stmt]:
    """Writes `out, self.state = ...` for a result that is only stored."""
    tidy: list[ast.stmt] = []
    for statement in statements:
        match tidy[-1:], statement:
            case [ast.Assign([ast.Tuple([*_, ast.Name(last)] as targets)])], ast.Assign(
                [ast.Attribute(ast.Name("%0")) as place], ast.Name(stored)
            ) if last == stored and draft.reads[last] == 1:
                targets[-1] = place
            case _:
                tidy.append(statement)
    return tidy


def _folded(statements: list[ast.stmt], draft: Draft) -> list[ast.stmt]:
    folder = Folder(draft)
    for statement in statements:
        _unpack_in_target(statement, draft)
        for body in bodies(statement):
            body[:] = _folded(body, draft)
        folder.add(_choice(statement, folder) or _comprehension(statement, folder) or statement)
    return _store_when_unpacking(_update_in_place(folder.result(), draft), draft)


def restore_expressions(statements: list[ast.stmt], draft: Draft) -> list[ast.stmt]:
    for statement in all_statements(statements):
        draft.reads.update(name.id for name in parts(statement)[1])
    statements = _folded(statements, draft)
    for statement in statements:
        _shorten(statement, draft)
    return statements
