"""Values as text: `str`, `format`, `%`, `print` and warnings."""

from __future__ import annotations

import ast
import re

from torchshim.migrate.decompile.ir import Op, Type, Var
from torchshim.migrate.decompile.operators.strings import is_whole_constant, rejoined
from torchshim.migrate.decompile.syntax import call, literal, name, statement, template

_SAME_AS_ITEM = {"Int", "Bool", "None", "Tensor"}
_SAME_ALONE = {"String", "DeviceObj"}
_PERCENT_FIELD = re.compile(r"%(.?)", re.DOTALL)


def _prints_alike(type: Type, *, is_item: bool = False) -> bool:
    """Whether `str` does what `support.to_text` does. In a container, Python uses `repr`."""
    if type.kind in ("Optional", "Union"):
        return all(_prints_alike(item, is_item=is_item) for item in type.items)
    if type.kind in ("List", "Dict", "Tuple") and not type.fields:
        return all(_prints_alike(item, is_item=True) for item in type.items)
    return type.kind in _SAME_AS_ITEM or (type.kind in _SAME_ALONE and not is_item)


def _printable(op: Op, type: Type, arg: ast.expr) -> ast.expr:
    if any(part.kind == "Complex" for part in type.parts()):
        raise op.refusal("TorchScript's text for a complex number is not reproduced")
    return arg if _prints_alike(type) else template("to_text(_0)", arg)


def _field(value: ast.expr, spec: str = "") -> ast.FormattedValue:
    return ast.FormattedValue(value, -1, ast.JoinedStr([ast.Constant(spec)]) if spec else None)


def _plain_field(op: Op, var: Var, arg: ast.expr) -> str | ast.FormattedValue:
    if is_whole_constant(var) or isinstance(var.constant, int):
        return str(var.constant)
    # Formatting a tensor of one number would show only the number.
    if any(part.kind == "Tensor" for part in var.type.parts()) and _prints_alike(var.type):
        return ast.FormattedValue(arg, ord("s"), None)
    return _field(_printable(op, var.type, arg))


def _f_string(op: Op, parts: list[str | ast.FormattedValue]) -> ast.expr:
    values: list[ast.expr] = []
    text, fields_touch = "", False
    for part in parts:
        if isinstance(part, str):
            text += part
            continue
        fields_touch |= bool(values) and not text
        values += [ast.Constant(text), part] if text else [part]
        text = ""
    if not values:
        return literal(text)
    joined = ast.JoinedStr([*values, ast.Constant(text)] if text else values)
    return rejoined(joined) if fields_touch and not op.has_whole_characters else joined


def _format(op: Op, args: list[ast.expr]) -> ast.expr:
    text = op.inputs[0].constant
    if not is_whole_constant(op.inputs[0]) or text.count("{}") >= len(args):
        filled = call(name("format_text"), args)
        return filled if op.has_whole_characters else rejoined(filled)
    first, *pieces = text.split("{}")
    parts: list[str | ast.FormattedValue] = [first]
    for var, arg, piece in zip(op.inputs[1:], args[1:], pieces, strict=False):
        parts += [_plain_field(op, var, arg), piece]
    return _f_string(op, parts)


def _percent_field(op: Op, key: str, var: Var, arg: ast.expr) -> str | ast.FormattedValue:
    kind = var.type.kind
    is_number = kind in ("Int", "Float", "Number")
    if key == "s" or (key == "c" and kind == "String") or (key in ("d", "i") and kind == "Int"):
        return _plain_field(op, var, arg)
    if key in ("d", "i") and is_number:
        return _field(template("int(_0)", arg))
    if key in ("e", "E", "f", "F") and is_number:
        rounded = template("torch.tensor(_0, dtype=torch.float32).item()", arg)
        return _field(rounded, "f" if key == "F" else key)
    if key == "c" and kind == "Int":
        return _field(template("byte_character(_0)", arg))
    raise op.refusal(f"%{key} of a {kind} is not supported")


def _percent_format(op: Op, args: list[ast.expr]) -> ast.expr | ast.stmt:
    text, given = op.inputs[0].constant, op.inputs[1]
    if not isinstance(text, str):
        raise op.refusal("the text before % is not a constant")
    values = [(given, args[1])]
    if given.type.kind == "Tuple":
        values = [
            (Var(item), template("_0[_1]", args[1], literal(index)))
            for index, item in enumerate(given.type.items)
        ]
    first, *rest = _PERCENT_FIELD.split(text)
    keys, pieces = rest[::2], rest[1::2]
    if len(keys) - keys.count("%") != len(values):
        return statement("raise TypeError('wrong number of arguments for format string')")
    if not set(keys) <= set("%cdieEfFs"):
        return statement("raise ValueError('TorchScript does not support this format specifier')")
    parts: list[str | ast.FormattedValue] = [first]
    for key, piece in zip(keys, pieces, strict=True):
        parts += ["%" if key == "%" else _percent_field(op, key, *values.pop(0)), piece]
    return _f_string(op, parts)


def spell(op: Op, args: list[ast.expr]) -> ast.expr | ast.stmt | None:
    if op.kind == "aten::format":
        return _format(op, args)
    if op.kind == "aten::percentFormat":
        return _percent_format(op, args)
    if op.kind == "aten::str":
        type = op.inputs[0].type
        text = _printable(op, type, args[0])
        return template("str(_0)", text) if _prints_alike(type) and type.kind != "String" else text
    if op.kind == "prim::Print":
        texts = [_printable(op, var.type, arg) for var, arg in zip(op.inputs, args, strict=True)]
        return ast.Expr(call(name("print"), texts))
    if op.kind == "aten::warn":
        return ast.Expr(template("warnings.warn(_0, stacklevel=2)", *args))
    return None
