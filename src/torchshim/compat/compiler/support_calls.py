"""Turns each call of a function from the decompiler's `support.py` back into its operator.

Those functions make Python do what TorchScript does, so TorchScript has no need of them.
"""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from torchshim.compat.compiler.annotations import checked_type
from torchshim.compat.compiler.scope import Scope, expression, put_at
from torchshim.migrate.decompile import scaffolding, support

# By the function and the number of its arguments.
_OPERATORS: dict[tuple[Callable[..., Any], int], str] = {
    (support.is_compiled, 0): "_torch_.jit.is_scripting()",
    (support.wrap_int64, 1): "_0",
    (support.divide, 2): "_0 / _1",
    (support.floor_divide, 2): "_0 // _1",
    (support.modulo, 2): "_torch_.ops.aten.remainder(_0, _1)",
    (support.power, 2): "_0 ** _1",
    (support.square_root, 1): "_torch_.ops.aten.sqrt(_0)",
    (support.logarithm, 1): "_torch_.ops.aten.log(_0)",
    (support.logarithm, 2): "_1(_0)",
    (support.or_infinite, 2): "_0(_1)",
    (support.or_nan, 2): "_0(_1)",
    (support.or_nan, 3): "_0(_1, _2)",
    (support.smaller, 2): "_torch_.ops.prim.min(_0, _1)",
    (support.larger, 2): "_torch_.ops.prim.max(_0, _1)",
    (support.sum_in_order, 1): "_torch_.ops.aten.sum(_0)",
    (support.number_to_tensor, 1): "_torch_.ops.prim.NumToTensor(_0)",
    (support.equal_lists, 2): "_0 == _1",
    (support.count_of, 2): "_0.count(_1)",
    (support.index_of, 2): "_0.index(_1)",
    (support.pop_first_item, 1): "_0.popitem()",
    (support.bytewise, 1): "_0",
    (support.rejoined, 1): "_0",
    (support.byte_character, 1): "_torch_.ops.aten.chr(_0)",
    (support.split_words, 1): "_0.split()",
    (support.to_text, 1): "_torch_.ops.aten.str(_0)",
    (scaffolding.from_code, 2): "_0",
    (scaffolding.to_code, 2): "_0",
}
_BY_NAME = {each.__name__: each for each, _ in _OPERATORS}
_BY_NAME |= {each.__name__: each for each in (support.has_type, support.format_text)}


@functools.lru_cache(maxsize=256)
def _code(function: Callable[..., Any]) -> list[str]:
    """Its parameters and statements, without annotations and docstring."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    if not isinstance(definition, ast.FunctionDef):
        return []
    body = definition.body[ast.get_docstring(definition) is not None :]
    return [*inspect.signature(function).parameters, *map(ast.dump, body)]


def _original(callee: Any) -> Callable[..., Any] | None:
    """Our support function of which `callee` is an unedited copy, or None."""
    ours = _BY_NAME.get(callee.__name__) if inspect.isfunction(callee) else None
    return ours if ours and _code(ours) == _code(callee) else None


def as_operator(call: ast.Call, scope: Scope) -> ast.expr | None:
    function, args = _original(scope.meaning(call.func)), call.args
    match call:
        case ast.Call(ast.Name("map"), [each, items]):
            return items if _original(scope.meaning(each)) is support.rejoined else None
    if function is None or call.keywords:
        return None
    if function is support.has_type:
        return expression("isinstance(_0, _1)", call, args[0], checked_type(args[1], scope))
    if function is support.format_text:
        return put_at(ast.Call(expression("_0.format", call, *args), args[1:], []), call)
    text = _OPERATORS.get((function, len(args)))
    return expression(text, call, *args) if text else None
