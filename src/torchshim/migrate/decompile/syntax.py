"""Small builders of Python syntax trees. An archive's text enters a tree only through these.

Until the names are final, a prefix marks each id: "%" for a local variable, "@" for a generated
class or function, and "=" for a local that `writing.naming` has named. An id without a prefix is a
builtin, an import, or a part of `support.py` or `scaffolding.py`.
"""

from __future__ import annotations

import ast
import functools
import keyword
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch

N = TypeVar("N", bound=ast.AST)

_PLACEHOLDER = re.compile(r"_(\d+)")
_MARKS = ("guess", "is_present")


def is_plain_name(text: str) -> bool:
    """Whether it is usable as written. Python normalises Unicode names, and mangles `__x`."""
    is_private = text.startswith("__") and not text.endswith("__")
    is_reserved = keyword.iskeyword(text) or text == "__debug__"
    return text.isascii() and text.isidentifier() and not is_reserved and not is_private


def name(identifier: str) -> ast.Name:
    return ast.Name(identifier, ast.Load())


def verbatim(identifier: str) -> ast.Name:
    """A local or field with its final name, marked to distinguish it from a global of that name."""
    return name(f"={identifier}")


def attribute(owner: ast.expr, text: str) -> ast.expr:
    if is_plain_name(text):
        return ast.Attribute(owner, text, ast.Load())
    return call(name("getattr"), [owner, ast.Constant(text)])


def call(
    function: ast.expr,
    args: Sequence[ast.expr] = (),
    keywords: Mapping[str, ast.expr] | None = None,
) -> ast.Call:
    named = [
        ast.keyword(key, value)
        if is_plain_name(key)
        else ast.keyword(None, ast.Dict([ast.Constant(key)], [value]))
        for key, value in (keywords or {}).items()
    ]
    return ast.Call(function, list(args), named)


def assign(target: ast.expr, value: ast.expr) -> ast.stmt:
    """An assignment. If `attribute` made the target a `getattr` call, it becomes a `setattr`."""
    if isinstance(target, ast.Call):
        return ast.Expr(call(name("setattr"), [*target.args, value]))
    return ast.Assign([target], value, lineno=0)


def guessed(node: N, comment: str) -> N:
    """Marks a node, or the last argument of a call, whose line then gets the comment."""
    parts = [*node.args, *(k.value for k in node.keywords)] if isinstance(node, ast.Call) else []
    vars(parts[-1] if parts else node).update({"guess": comment} if comment else {})
    return node


def present(node: N) -> N:
    """Marks a read of an optional variable at which the archive knows that it is not None."""
    vars(node)["is_present"] = True
    return node


def is_present(node: ast.AST) -> bool:
    return "is_present" in vars(node)


def guess_of(node: ast.AST) -> str:
    return str(vars(node).get("guess", ""))


def comment_on(node: ast.AST) -> str:
    """The text that follows the node on its line, for all the guesses in it."""
    guesses = dict.fromkeys(filter(None, map(guess_of, ast.walk(node))))
    return f"  # guess: {'; '.join(guesses)}" if guesses else ""


def clone(node: N, replacements: Sequence[ast.expr] = ()) -> N:
    """A copy in which each name `_0`, `_1` and so on is replaced by that item of `replacements`."""

    def copied(item: Any) -> Any:
        if isinstance(item, list):
            return [copied(each) for each in item]
        if not isinstance(item, ast.AST):
            return item
        if replacements and isinstance(item, ast.Name) and _PLACEHOLDER.fullmatch(item.id):
            return clone(replacements[int(item.id[1:])])
        twin = type(item)(**{key: copied(value) for key, value in ast.iter_fields(item)})
        vars(twin).update({key: vars(item)[key] for key in _MARKS if key in vars(item)})
        return ast.copy_location(twin, item)

    result: N = copied(node)
    return result


@functools.lru_cache(maxsize=4096)
def _parsed(text: str) -> ast.stmt:
    return ast.parse(text).body[0]


def statement(text: str, *parts: ast.expr) -> ast.stmt:
    """Parses our own `text`, never an archive's, with `parts` for `_0`, `_1` and so on."""
    return clone(_parsed(text), parts)


def template(text: str, *parts: ast.expr) -> ast.expr:
    """As `statement`, for an expression."""
    parsed = statement(text, *parts)
    assert isinstance(parsed, ast.Expr)
    return parsed.value


def _number(value: float) -> ast.expr:
    if math.isnan(value):
        return template("math.nan")
    if math.copysign(1, value) < 0:
        return ast.UnaryOp(ast.USub(), _number(-value))
    return template("math.inf") if value == math.inf else ast.Constant(value)


def literal(value: Any) -> ast.expr:
    """A number, string, dtype, layout, memory format or device, or a container of them."""
    if value is None or value is Ellipsis or isinstance(value, (bool, str)):
        return ast.Constant(value)
    if isinstance(value, (int, float)):
        return _number(value)
    if isinstance(value, complex):
        return template("complex(_0, _1)", _number(value.real), _number(value.imag))
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)):
        return template(str(value))
    if isinstance(value, torch.device):
        return template("torch.device(_0)", ast.Constant(str(value)))
    if isinstance(value, list):
        return ast.List([literal(item) for item in value], ast.Load())
    if isinstance(value, tuple):
        return ast.Tuple([literal(item) for item in value], ast.Load())
    if isinstance(value, dict):
        return ast.Dict([literal(key) for key in value], [literal(v) for v in value.values()])
    raise TypeError(f"a {type(value).__name__} has no literal")
