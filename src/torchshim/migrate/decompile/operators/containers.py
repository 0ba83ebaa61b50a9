"""Lists and dicts."""

from __future__ import annotations

import ast
import math

from torchshim.migrate.decompile.ir import Op, Var
from torchshim.migrate.decompile.syntax import attribute, call, statement, template

_ON_BOTH = {
    "aten::len": "len(_0)",
    "aten::__getitem__": "_0[_1]",
    "aten::__contains__": "_1 in _0",
    "aten::copy": "_0.copy()",
    "aten::_set_item": "_0[_1] = _2",
    "aten::Delete": "del _0[_1]",
    "aten::clear": "_0.clear()",
}
_ON_LISTS = {
    **_ON_BOTH,
    "aten::select": "_0[_1]",
    "aten::list": "list(_0)",
    "aten::Size": "_0",
    "aten::add": "_0 + _1",
    "aten::mul": "_0 * _1",
    "aten::eq": "_0 == _1",
    "aten::ne": "_0 != _1",
    "aten::index": "_0.index(_1)",
    "aten::count": "_0.count(_1)",
    "aten::sorted": "sorted(_0)",
    "aten::sum": "sum(_0)",
    "aten::all": "all(_0)",
    "aten::any": "any(_0)",
    "aten::append": "_0.append(_1)",
    "aten::extend": "_0.extend(_1)",
    "aten::add_": "_0.extend(_1)",
    "aten::mul_": "_0[:] = _0 * _1",
    "aten::insert": "_0.insert(_1, _2)",
    "aten::remove": "_0.remove(_1)",
    "aten::reverse": "_0.reverse()",
    "aten::_infer_size": "list(torch.broadcast_shapes(_0, _1))",
    "aten::broadcast_shapes": "list(torch.broadcast_shapes(_0, _1))",
}
# Python's lists assume that an item equals itself, which is false for NaN.
_ON_LISTS_WITH_NAN = {
    "aten::eq": "equal_lists(_0, _1)",
    "aten::ne": "not equal_lists(_0, _1)",
    "aten::__contains__": "count_of(_0, _1) > 0",
    "aten::count": "count_of(_0, _1)",
    "aten::index": "index_of(_0, _1)",
    "aten::remove": "del _0[index_of(_0, _1)]",
}
_ON_FLOAT_LISTS = {
    **_ON_LISTS_WITH_NAN,
    "aten::eq": "_0 is _1 or equal_lists(_0, _1)",
    "aten::ne": "_0 is not _1 and not equal_lists(_0, _1)",
}
_ON_DICTS = {
    **_ON_BOTH,
    "aten::update": "_0.update(_1)",
    "aten::popitem": "pop_first_item(_0)",
}
DICT_VIEWS = {"aten::keys": "_0", "aten::values": "_0.values()", "aten::items": "_0.items()"}
_DICT_METHODS = ("aten::get", "aten::pop", "aten::setdefault")
# These change a container but return an item, so they are expressions and not statements.
_GIVE_AN_ITEM = ("aten::popitem",)
_NO_BOUND = 2**63 - 1


def slice_of(op: Op, args: list[ast.expr]) -> ast.Slice:
    """The brackets of an `aten::slice` of a list or string."""
    _, start, end, step = op.inputs
    is_forward = isinstance(step.constant, int) and step.constant > 0
    has_start = not (
        start.equals(None) or start.equals(_NO_BOUND) or (start.equals(0) and is_forward)
    )
    has_end = not (end.equals(None) or end.equals(_NO_BOUND))
    return ast.Slice(
        args[1] if has_start else None,
        args[2] if has_end else None,
        None if step.equals(1) else args[3],
    )


def _is_free_of_nan(var: Var) -> bool:
    values = var.constant if isinstance(var.constant, list) else [var.constant]
    return all(isinstance(value, float) and not math.isnan(value) for value in values)


def _list_text(op: Op) -> str | None:
    item = op.inputs[0].type.items[0].kind
    if item in ("Float", "Tensor") and op.kind in _ON_LISTS_WITH_NAN:
        if not any(map(_is_free_of_nan, op.inputs)):
            return (_ON_FLOAT_LISTS if item == "Float" else _ON_LISTS_WITH_NAN)[op.kind]
    elif op.kind == "aten::sum" and item == "Float":
        return "sum_in_order(_0)"
    elif op.kind == "aten::sum" and item == "Complex":
        return None
    elif op.kind == "aten::sort":
        return "_0.sort()" if op.inputs[1].equals(False) else "_0.sort(reverse=_1)"
    elif op.kind in ("prim::min", "prim::max"):
        name = op.kind.removeprefix("prim::")
        return f"{name}(_0)" if len(op.inputs) == 1 else f"{name}(_0, _1)"
    return _ON_LISTS.get(op.kind)


def _written(op: Op, text: str | None, args: list[ast.expr]) -> ast.expr | ast.stmt | None:
    if text is None:
        return None
    is_statement = op.written and op.kind not in _GIVE_AN_ITEM
    return statement(text, *args) if is_statement else template(text, *args)


def spell(op: Op, args: list[ast.expr]) -> ast.expr | ast.stmt | None:
    kinds = [var.type.kind for var in op.inputs]
    if op.kind == "aten::dict":
        return template("dict(_0)", *args) if args else template("{}")
    if op.kind == "aten::mul" and kinds == ["Int", "List"]:
        return template("_0 * _1", *args)
    if kinds[:1] == ["Dict"]:
        if op.kind in DICT_VIEWS:
            view = template(DICT_VIEWS[op.kind], *args)
            return view if op.is_only_read else template("list(_0)", view)
        if op.kind in _DICT_METHODS:
            return call(attribute(args[0], op.kind.removeprefix("aten::")), args[1:])
        return _written(op, _ON_DICTS.get(op.kind), args)
    if kinds[:1] != ["List"]:
        return None
    if op.kind == "aten::slice":
        return ast.Subscript(args[0], slice_of(op, args), ast.Load())
    if op.kind == "aten::pop":
        return template("_0.pop()" if op.inputs[1].equals(-1) else "_0.pop(_1)", *args)
    return _written(op, _list_text(op), args)
