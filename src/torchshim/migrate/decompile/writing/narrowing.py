"""Asserts that an optional value is present wherever torch's compiler could not tell.

The archive's types show that the value is not None there. The compiler can infer that from an `if`,
but not through a flag or a `continue`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.writing.draft import all_statements, assigned_names

Known = frozenset[str]


def _implied(test: ast.expr, outcome: bool) -> Known:
    """The variables that are not None if the test has this outcome."""
    match test:
        case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot() as check], [ast.Constant(None)]):
            return frozenset([name] if isinstance(check, ast.IsNot) == outcome else [])
        case ast.Call(ast.Name("isinstance" | "has_type"), [ast.Name(name), _]):
            return frozenset([name])
        case ast.UnaryOp(ast.Not(), operand):
            return _implied(operand, not outcome)
        case ast.BoolOp(operator, values) if isinstance(operator, ast.And) == outcome:
            return frozenset().union(*(_implied(value, outcome) for value in values))
    return frozenset()


def _required(node: ast.AST) -> Iterator[str]:
    """The variables that must be present whenever the node is evaluated."""
    parts: list[ast.AST]
    match node:
        case ast.Name(name):
            yield from [name] if syntax.is_present(node) else []
            return
        case ast.If(part) | ast.IfExp(part) | ast.Assert(part) | ast.BoolOp(_, [part, *_]):
            parts = [part]
        case ast.For(_, part) | ast.With([ast.withitem(part)]):
            parts = [part]
        case ast.ListComp(generators=[loop]) | ast.DictComp(generators=[loop]):
            parts = [loop.iter]
        # A copy may be on a path where its value is never read.
        case (
            ast.While()
            | ast.Assign([ast.Name()], ast.Name())
            | ast.Assign([ast.Tuple()], ast.Tuple())
        ):
            parts = []
        case _:
            parts = list(ast.iter_child_nodes(node))
    for each in parts:
        yield from _required(each)


def _after(statement: ast.stmt, known: Known) -> Known | None:
    """The variables known to be present after the statement. None if it returns or raises."""
    match statement:
        case ast.Return() | ast.Raise():
            return None
        case ast.Assert(test):
            return known | _implied(test, True)
        case ast.With(_, body):
            return assert_presence(body, known)
        case ast.If(test, body, orelse):
            sides = (body, _implied(test, True)), (orelse, _implied(test, False))
            ends = [assert_presence(block, known | implied) for block, implied in sides]
            reached = [end for end in ends if end is not None]
            return frozenset.intersection(*reached) if reached else None
    known = known.difference(*map(assigned_names, all_statements([statement])))
    if isinstance(statement, (ast.For, ast.While)):
        assert_presence(statement.body, known)
    return known


def assert_presence(statements: list[ast.stmt], known: Known = frozenset()) -> Known | None:
    """Returns the variables that the compiler knows to be present after the statements."""
    result: list[ast.stmt] = []
    end: Known | None = known
    for statement in statements:
        for name in dict.fromkeys(name for name in _required(statement) if name not in known):
            result.append(syntax.statement("assert _0 is not None", syntax.name(name)))
            known |= {name}
        result.append(statement)
        end = _after(statement, known)
        known = known if end is None else end
    statements[:] = result
    return end
