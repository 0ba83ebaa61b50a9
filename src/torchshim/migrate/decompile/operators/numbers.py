"""Arithmetic, comparison and `math` on numbers and bools."""

from __future__ import annotations

import ast
from collections.abc import Callable

from torchshim.migrate.decompile.analyses.signs import Sign, is_nonzero, sign
from torchshim.migrate.decompile.ir import Op, Var
from torchshim.migrate.decompile.syntax import literal, template

COMPARISONS = {
    "aten::eq": "_0 == _1",
    "aten::ne": "_0 != _1",
    "aten::lt": "_0 < _1",
    "aten::le": "_0 <= _1",
    "aten::gt": "_0 > _1",
    "aten::ge": "_0 >= _1",
}
_ON_ANY_NUMBER = {
    **COMPARISONS,
    "aten::add": "_0 + _1",
    "aten::sub": "_0 - _1",
    "aten::mul": "_0 * _1",
    "aten::neg": "-_0",
    "prim::abs": "abs(_0)",
}
_WITH_DOMAIN = ("sin", "cos", "tan", "asin", "acos", "acosh")
_OVERFLOWING = ("exp", "expm1", "sinh", "cosh")
_ON_REAL_NUMBERS = {
    "aten::__not__": "not _0",
    "aten::__and__": "_0 & _1",
    "aten::__or__": "_0 | _1",
    "aten::__xor__": "_0 ^ _1",
    "aten::__lshift__": "_0 << _1",
    "aten::__rshift__": "_0 >> _1",
    "aten::atan2": "math.atan2(_0, _1)",
    "aten::copysign": "math.copysign(_0, _1)",
    "aten::gcd": "math.gcd(_0, _1)",
    "aten::factorial": "wrap_int64(math.factorial(_0))",
    "aten::fmod": "or_nan(math.fmod, _0, _1)",
    "aten::mathremainder": "or_nan(math.remainder, _0, _1)",
    "aten::log1p": "math.log1p(_0) if _0 > -1 else logarithm(_0 + 1)",
    "prim::rangelist": "list(range(_0))",
    **{
        f"aten::{name}": f"math.{name}(_0)"
        for name in (
            *("floor", "ceil", "fabs", "modf", "frexp", "isnan", "isinf", "isfinite"),
            *("atan", "tanh", "asinh", "erf", "erfc", "degrees", "radians"),
        )
    },
    **{f"aten::{name}": f"or_nan(math.{name}, _0)" for name in _WITH_DOMAIN},
    **{f"aten::{name}": f"or_infinite(math.{name}, _0)" for name in _OVERFLOWING},
}
_REAL = {"Int", "Float", "Bool", "Number"}
# No 64-bit integer to this power is too large for a float.
_SAFE_EXPONENT = 16


def _all_ints(op: Op) -> bool:
    return all(var.type.kind == "Int" for var in op.inputs)


def as_float(var: Var, arg: ast.expr) -> ast.expr:
    if var.type.kind == "Float":
        return arg
    is_known = isinstance(var.constant, int)
    return literal(float(var.constant)) if is_known else template("float(_0)", arg)


def _divide(op: Op, args: list[ast.expr]) -> ast.expr:
    return template("_0 / _1" if is_nonzero(op.inputs[1]) else "divide(_0, _1)", *args)


def _floor_divide(op: Op, args: list[ast.expr]) -> ast.expr:
    return template("_0 // _1" if _all_ints(op) else "floor_divide(_0, _1)", *args)


def _remainder(op: Op, args: list[ast.expr]) -> ast.expr:
    return template("_0 % _1" if _all_ints(op) else "modulo(_0, _1)", *args)


def _divmod(op: Op, args: list[ast.expr]) -> ast.expr | None:
    return template("divmod(_0, _1)", *args) if _all_ints(op) else None


def _power(op: Op, args: list[ast.expr]) -> ast.expr | None:
    if op.outputs[0].type.kind != "Float":
        return None
    base, exponent = op.inputs[0], op.inputs[1].constant
    if isinstance(exponent, (int, float)):
        is_real = exponent % 1 == 0 or sign(base) != Sign.UNKNOWN
        is_small = abs(exponent) <= (_SAFE_EXPONENT if base.type.kind == "Int" else 1)
        if is_real and is_small:
            first = args[0] if isinstance(exponent, float) else as_float(base, args[0])
            return template("_0 ** _1", first, args[1])
    return template("power(_0, _1)", *args)


def _square_root(op: Op, args: list[ast.expr]) -> ast.expr:
    may_be_negative = sign(op.inputs[0]) == Sign.UNKNOWN
    return template("square_root(_0)" if may_be_negative else "math.sqrt(_0)", *args)


def _logarithm(op: Op, args: list[ast.expr]) -> ast.expr:
    logarithms = [
        template("math.log(_0)" if sign(var) == Sign.POSITIVE else "logarithm(_0)", arg)
        for var, arg in zip(op.inputs, args, strict=True)
    ]
    return logarithms[0] if len(args) == 1 else template("divide(_0, _1)", *logarithms)


def _decimal_logarithm(op: Op, args: list[ast.expr]) -> ast.expr:
    is_positive = sign(op.inputs[0]) == Sign.POSITIVE
    return template("math.log10(_0)" if is_positive else "logarithm(_0, math.log10)", *args)


def _round(op: Op, args: list[ast.expr]) -> ast.expr:
    """With a number of digits, Python's `round` gives a float too."""
    return template("round(_0, 0)", as_float(op.inputs[0], args[0]))


def _extreme(op: Op, args: list[ast.expr]) -> ast.expr:
    name = op.kind.removeprefix("prim::")
    if _all_ints(op):
        return template(f"{name}(_0, _1)", *args)
    if all(var.type.kind != "Float" for var in op.inputs):
        return template("smaller(_0, _1)" if name == "min" else "larger(_0, _1)", *args)
    # If either is NaN, Python gives its first argument and TorchScript its second.
    return template(f"{name}(_1, _0)", *map(as_float, op.inputs, args))


def _hash(op: Op, args: list[ast.expr]) -> ast.expr | None:
    return args[0] if _all_ints(op) else None


def _range_length(op: Op, args: list[ast.expr]) -> ast.expr:
    start, _, step = op.inputs
    if step.equals(1):
        return template("max(_1, 0)" if start.equals(0) else "max(_1 - _0, 0)", *args)
    return template("len(range(_0, _1, _2))", *args)


def _range_item(op: Op, args: list[ast.expr]) -> ast.expr:
    _, start, step = op.inputs
    offset = "_0" if step.equals(1) else "_0 * _2"
    return template(offset if start.equals(0) else f"_1 + {offset}", *args)


_RULES: dict[str, Callable[[Op, list[ast.expr]], ast.expr | None]] = {
    "aten::div": _divide,
    "aten::floordiv": _floor_divide,
    "aten::remainder": _remainder,
    "aten::divmod": _divmod,
    "aten::pow": _power,
    "aten::sqrt": _square_root,
    "aten::log": _logarithm,
    "aten::log10": _decimal_logarithm,
    "aten::hash": _hash,
    "aten::round": _round,
    "prim::min": _extreme,
    "prim::max": _extreme,
    "aten::__range_length": _range_length,
    "aten::__derive_index": _range_item,
}


def spell(op: Op, args: list[ast.expr]) -> ast.expr | None:
    kinds = {var.type.kind for var in op.inputs}
    if not kinds or any(var.type.kind == "Tensor" for var in op.outputs):
        return None
    if kinds <= _REAL | {"Complex"} and op.kind in _ON_ANY_NUMBER:
        return template(_ON_ANY_NUMBER[op.kind], *args)
    if not kinds <= _REAL:
        return None
    if op.kind in _RULES:
        return _RULES[op.kind](op, args)
    return template(_ON_REAL_NUMBERS[op.kind], *args) if op.kind in _ON_REAL_NUMBERS else None
