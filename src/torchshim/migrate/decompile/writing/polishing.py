"""The last touches to a function whose locals have their names."""

from __future__ import annotations

import ast

from torchshim.migrate.decompile.writing.draft import Draft, bodies, leaves_block
from torchshim.migrate.decompile.writing.idioms import joined, negated

_TAKE_SIZES = {"view", "reshape", "expand", "permute", "repeat", "new_zeros", "new_ones"}
_FACTORIES = {"zeros", "ones", "empty", "rand", "randn"}
SIZE_CALLS = _TAKE_SIZES | _FACTORIES
# TorchScript has no `//=`, and its `%=` is `fmod`.
_UPDATES = (ast.Add, ast.Sub, ast.Mult, ast.Div)


def _as_test(test: ast.expr) -> ast.expr:
    """Drops the `bool()` that a condition implies."""
    match test:
        case ast.Call(ast.Name("bool"), [value]):
            return value
        case ast.BoolOp(_, values):
            test.values = [_as_test(value) for value in values]
        case ast.UnaryOp(ast.Not(), operand):
            test.operand = _as_test(operand)
    return test


def _without_self_copies(statement: ast.stmt) -> list[ast.stmt]:
    match statement:
        case ast.Assign([ast.Name(target)], ast.Name(source)) if target == source:
            return []
        case ast.Assign([ast.Tuple(targets) as left], ast.Tuple(sources) as right):
            pairs = [
                p for p in zip(targets, sources, strict=True) if ast.dump(p[0]) != ast.dump(p[1])
            ]
            left.elts, right.elts = [a for a, _ in pairs], [b for _, b in pairs]
            if len(pairs) == 1:
                statement.targets[0], statement.value = pairs[0]
            return [statement] if pairs else []
    return [statement]


def _drop_final(statements: list[ast.stmt], kind: type[ast.stmt]) -> None:
    """Drops a `continue` or bare `return` where control would go there anyway."""
    if statements and isinstance(statements[-1], kind) and not getattr(statements[-1], "value", 0):
        statements.pop()
    match statements[-1:]:
        case [ast.If(_, body, orelse)] if orelse or len(body) > 1:
            _drop_final(body, kind)
            _drop_final(orelse, kind)


def _checks_type(test: ast.expr) -> bool:
    return any(getattr(node, "id", "") in ("isinstance", "has_type") for node in ast.walk(test))


def _branch(statement: ast.If, draft: Draft) -> list[ast.stmt]:
    body, orelse = statement.body, statement.orelse
    if not body and not orelse:
        return [] if isinstance(statement.test, ast.Name) else [ast.Expr(statement.test)]
    # A guard comes first, and what it guards follows it unindented.
    is_guard = leaves_block(orelse) and (
        not leaves_block(body) or (isinstance(orelse[-1], ast.Raise) and len(orelse) < len(body))
    )
    if not body or is_guard:
        statement.test, body, orelse = negated(statement.test, draft), orelse, body
    rest, orelse = (orelse, []) if leaves_block(body) else ([], orelse)
    match orelse:
        case [ast.If(ast.Compare(_, [ast.NotEq()]) as other, [ast.Raise()] as failure, []), _, *_]:
            orelse = [ast.If(negated(other, draft), orelse[1:], failure)]
    statement.body, statement.orelse = body, orelse
    match body:
        case [ast.Raise(error) as raising] if raising in draft.assertions:
            message = error.args[0] if isinstance(error, ast.Call) else None
            return [ast.Assert(negated(statement.test, draft), message), *rest]
        # libtorch cannot load what it saves for an `and` that narrows a union.
        case [ast.If(test, inner, [])] if not orelse and not _checks_type(statement.test):
            statement.test, statement.body = joined(ast.And(), statement.test, test), inner
    return [statement, *rest]


def _loop(loop: ast.For | ast.While, draft: Draft) -> None:
    _drop_final(loop.body, ast.Continue)
    loop.body[:] = _polished(loop.body, draft, into_loops=False)
    while isinstance(loop, ast.While) and loop.body:
        match loop.body[0]:
            case ast.If(test, [ast.Break()], []):
                is_endless = isinstance(loop.test, ast.Constant)
                going = negated(test, draft)
                loop.test = going if is_endless else joined(ast.And(), loop.test, going)
                del loop.body[0]
            case _:
                return


def _augmented(statement: ast.stmt, draft: Draft) -> ast.stmt:
    """Writes `n += 1` for `n = n + 1`, but only for numbers and strings, which are immutable."""
    match statement:
        case ast.Assign([ast.Name() | ast.Attribute() as target], ast.BinOp(left, operator, right)):
            is_number = (
                draft.kinds.get(target) in ("Int", "Float", "String") or statement in draft.numeric
            )
            if is_number and isinstance(operator, _UPDATES) and ast.dump(target) == ast.dump(left):
                return ast.AugAssign(target, operator, right)
    return statement


def _drop_repeated_return(before: list[ast.stmt], statement: ast.stmt) -> None:
    """A branch need not end in the very `return` that follows it."""
    match before[-1:], statement:
        case [ast.If(_, [_, *_, last] as body, [])], ast.Return():
            if ast.dump(last) == ast.dump(statement):
                body.pop()


def _polished(statements: list[ast.stmt], draft: Draft, into_loops: bool = True) -> list[ast.stmt]:
    tidy: list[ast.stmt] = []
    for statement in statements:
        is_loop = isinstance(statement, (ast.For, ast.While))
        for body in bodies(statement) if into_loops or not is_loop else ():
            body[:] = _polished(body, draft, into_loops)
        if into_loops and isinstance(statement, (ast.For, ast.While)):
            _loop(statement, draft)
        if isinstance(statement, ast.If):
            tidy += _branch(statement, draft)
        else:
            _drop_repeated_return(tidy, statement)
            tidy += _without_self_copies(_augmented(statement, draft))
    return tidy


def _spread_list(call: ast.Call, draft: Draft) -> None:
    """Writes `x.view(n, -1)`, `torch.zeros(n, 4)` and, for `f(*[a, b])`, `f(a, b)`."""
    match call:
        case ast.Call(_, [*_, ast.Starred(ast.List(items))]):
            call.args[-1:] = items
        case ast.Call(ast.Attribute(owner, name), [ast.List([_, *_] as sizes)]):
            is_torch = isinstance(owner, ast.Name) and owner.id == "torch"
            if call in draft.tensor_calls and name in (_FACTORIES if is_torch else _TAKE_SIZES):
                call.args = sizes


def polish(function: ast.FunctionDef, draft: Draft) -> None:
    function.body = _polished(function.body, draft)
    _drop_final(function.body, ast.Return)
    function.body = _polished(function.body, draft)
    for node in ast.walk(function):
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            _as_test(node)
        if isinstance(node, (ast.If, ast.While, ast.IfExp, ast.Assert)):
            node.test = _as_test(node.test)
        elif isinstance(node, ast.comprehension):
            node.ifs = [_as_test(test) for test in node.ifs]
        elif isinstance(node, ast.Call):
            _spread_list(node, draft)
        if isinstance(node, (ast.FunctionDef, ast.For, ast.While, ast.With)) and not node.body:
            node.body = [ast.Pass()]
