"""Strings, which to TorchScript are bytes, and whose methods know only ASCII.

The bytes of a partial character are kept as surrogates, as in Python's file names. See
`support.bytewise`.
"""

from __future__ import annotations

import ast
import re

from torchshim.migrate.decompile import support
from torchshim.migrate.decompile.ir import Op, Var
from torchshim.migrate.decompile.ir_edits import identity
from torchshim.migrate.decompile.operators.containers import slice_of
from torchshim.migrate.decompile.operators.numbers import COMPARISONS
from torchshim.migrate.decompile.syntax import attribute, call, template

_CLASSES = ("digit", "decimal", "numeric", "alnum", "alpha", "upper", "lower", "title")
_CASES = ("lower", "upper", "swapcase", "capitalize", "title")
_ON_BYTES = {
    "aten::len": "len(_0)",
    "aten::ord": "ord(_0) % 256",
    "aten::list": "list(_0)",
    "aten::__getitem__": "_0[_1]",
    "prim::StringIndex": "_0[_1]",
    "aten::isspace": r"_0 != '' and not _0.strip(' \t\n\v\f\r')",
    **{f"aten::is{what}": f"_0.is{what}()" for what in _CLASSES},
    **{f"aten::{method}": f"rejoined(_0.{method}())" for method in _CASES},
    # TorchScript pads in front of a sign too.
    "aten::zfill": "rejoined(_0.rjust(_1, '0'))",
}
_FROM_INTS = {
    "aten::chr": "byte_character(_0)",
    "aten::hex": "hex(_0)",
    "aten::oct": "oct(_0)",
    "aten::bin": "bin(_0)",
}
_LOOSE_BYTE = re.compile("[\udc80-\udcff]")
_SEARCHES = ("find", "rfind", "index", "rindex", "count", "startswith", "endswith")
_STRIPS = ("strip", "lstrip", "rstrip")
_PADS = ("ljust", "rjust", "center")


def _is_ascii_constant(var: Var) -> bool:
    return isinstance(var.constant, str) and var.constant.isascii()


def strips_whole(op: Op) -> bool:
    """TorchScript strips single bytes, so only ASCII leaves all characters whole."""
    return _is_ascii_constant(op.inputs[1])


def is_whole_constant(var: Var) -> bool:
    return isinstance(var.constant, str) and not _LOOSE_BYTE.search(var.constant)


def is_whole(op: Op, var: Var) -> bool:
    return is_whole_constant(var) or op.has_whole_characters


def searches_all(op: Op) -> bool:
    """Whether it searches the whole string. With bounds, TorchScript differs from Python."""
    text, _, start, end = op.inputs
    length = end.made_by("aten::len")
    is_length = length is not None and identity(length.inputs[0]) == identity(text)
    is_beyond = (
        isinstance(text.constant, str)
        and isinstance(end.constant, int)
        and end.constant >= len(support.bytewise(text.constant))
    )
    return start.equals(0) and (end.equals(-1) or is_length or is_beyond)


def rejoined(text: ast.expr) -> ast.expr:
    """Wraps the text in `support.rejoined`, which turns adjacent bytes back into characters."""
    return template("rejoined(_0)", text)


def bytewise(var: Var, arg: ast.expr) -> ast.expr:
    is_same = var.type.kind != "String" or _is_ascii_constant(var)
    return arg if is_same else template("bytewise(_0)", arg)


def _method(method: str, args: list[ast.expr]) -> ast.expr:
    return call(attribute(args[0], method), args[1:])


def _on_bytes(op: Op, method: str, args: list[ast.expr]) -> ast.expr:
    return _method(method, list(map(bytewise, op.inputs, args)))


def _search(op: Op, method: str, args: list[ast.expr]) -> ast.expr | None:
    if not searches_all(op):
        return None
    if method in ("count", "startswith", "endswith") and is_whole(op, op.inputs[1]):
        return _method(method, args[:2])
    return _on_bytes(op, method, args[:2])


def _without_default_limit(op: Op, args: list[ast.expr]) -> list[ast.expr]:
    return args[:-1] if op.inputs[-1].equals(-1) else args


def _split(op: Op, method: str, args: list[ast.expr]) -> ast.expr | None:
    separator = op.inputs[1]
    if separator.type.kind == "None":
        return template("split_words(_0)", *args)
    if separator.type.kind != "String":
        return None
    args = _without_default_limit(op, args)
    if is_whole(op, separator):
        return _method(method, args)
    return template("list(map(rejoined, _0))", _on_bytes(op, method, args))


def _on_string(op: Op, args: list[ast.expr]) -> ast.expr | None:
    method = op.kind.removeprefix("aten::")
    if op.kind in _ON_BYTES:
        return template(_ON_BYTES[op.kind], *map(bytewise, op.inputs, args))
    if op.kind in COMPARISONS:
        is_same = method in ("eq", "ne") or op.has_whole_characters
        operands = args if is_same else list(map(bytewise, op.inputs, args))
        return template(COMPARISONS[op.kind], *operands)
    if method == "add":
        joined = template("_0 + _1", *args)
        return joined if any(is_whole(op, var) for var in op.inputs) else rejoined(joined)
    if method == "join":
        joined, separator = template("_0.join(_1)", *args), op.inputs[0]
        keeps_apart = is_whole_constant(separator) and separator.constant != ""
        return joined if keeps_apart or op.has_whole_characters else rejoined(joined)
    if method == "slice":
        data = bytewise(op.inputs[0], args[0])
        return rejoined(ast.Subscript(data, slice_of(op, args), ast.Load()))
    if method in _SEARCHES:
        return _search(op, method, args)
    if method in ("split", "rsplit"):
        return _split(op, method, args)
    if method in _STRIPS:
        return _method(method, args) if strips_whole(op) else rejoined(_on_bytes(op, method, args))
    if method in _PADS:
        return rejoined(_on_bytes(op, method, args[:2] if op.inputs[2].equals(" ") else args))
    if method == "replace":
        args = _without_default_limit(op, args)
        is_same = op.has_whole_characters
        return _method(method, args) if is_same else rejoined(_on_bytes(op, method, args))
    # Python refuses an empty separator here.
    if method in ("partition", "rpartition") and is_whole_constant(op.inputs[1]):
        return _method(method, args) if op.inputs[1].constant else None
    return None


def spell(op: Op, args: list[ast.expr]) -> ast.expr | None:
    if op.kind in _FROM_INTS:
        return template(_FROM_INTS[op.kind], *args)
    return _on_string(op, args) if op.inputs and op.inputs[0].type.kind == "String" else None
