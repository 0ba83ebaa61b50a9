"""The operators that the rewrites add to libtorch's."""

from __future__ import annotations

import ast
from collections.abc import Callable, Container
from typing import Any

from torchshim.migrate.decompile.ir import Call, Indexing, Iteration, Op, Type
from torchshim.migrate.decompile.syntax import call, literal, name, statement, template

UPDATES = {"aten::add_": "+=", "aten::sub_": "-=", "aten::mul_": "*=", "aten::div_": "/="}
_TORCH_MODULES = {"torch.nn.functional": "F", "torch.nn.utils.rnn": "nn.utils.rnn"}
_CONTAINERS = ("Optional", "Tuple", "List", "Dict")
_EXPRESSIONS = {
    "py::or_zero": "_0 if _1 else 0",
    "py::truncating_div": "math.trunc(_0 / _1)",
    "py::cast": "_0.to(_1)",
    "py::cast_if_floating": "_0.to(_1) if _0.is_floating_point() else _0",
    "py::div": "_0 / _1",
    "py::sub": "_0 - _1",
    "py::in": "_1 in _0",
    "py::not_in": "_1 not in _0",
}


def _call(op: Call, args: list[ast.expr]) -> ast.expr:
    keywords = op.parameters[op.positional :]
    first = len(args) - len(keywords)
    function = template(f"{_TORCH_MODULES.get(op.module, op.module)}.{op.name}".lstrip("."))
    made = call(function, args[:first], dict(zip(keywords, args[first:], strict=True)))
    # Torch's functions give a tuple where their scripted copies give a list.
    gives_list = op.parameters and [var.type.kind for var in op.outputs] == ["List"]
    return template("list(_0)", made) if gives_list else made


def _iteration(op: Iteration, args: list[ast.expr]) -> ast.expr:
    if op.views == ("keys", "values"):
        args = [template("_0.items()", args[0])]
    elif op.views:
        pairs = zip(op.views, args, strict=True)
        args = [arg if view == "keys" else template("_0.values()", arg) for view, arg in pairs]
    elif op.span != slice(None):
        args = [ast.Subscript(arg, _item(op.span, literal), ast.Load()) for arg in args]
    items = args[0] if len(args) == 1 else call(name("zip"), args)
    start = [literal(op.first_index)] if op.first_index else []
    return items if op.first_index is None else call(name("enumerate"), [items, *start])


def _item(item: Any, part: Callable[[int], ast.expr]) -> ast.expr:
    if isinstance(item, slice):
        bounds = item.start, item.stop, item.step
        return ast.Slice(*(None if bound is None else part(bound) for bound in bounds))
    return part(item) if isinstance(item, int) else literal(item)


def _indexing(op: Indexing, args: list[ast.expr]) -> ast.expr | ast.stmt:
    items = [_item(item, args.__getitem__) for item in op.items]
    index = items[0] if len(items) == 1 else ast.Tuple(items, ast.Load())
    place = ast.Subscript(args[0], index, ast.Load())
    if op.kind == "py::store":
        return statement(f"_0 {UPDATES.get(op.name, '=')} _1", place, args[-1])
    return template("_0.clone()", place) if op.kind == "py::copy_subscript" else place


def is_converted(type: Type, copied: Container[Type], depth: int = 0) -> bool:
    """Whether TorchScript may convert or copy an argument of this type."""
    if type.kind in ("DeviceObj", "Enum") or (type.kind, depth) == ("Float", 0) or type.fields:
        return True
    parts = type.items[type.kind == "Dict" :] if type.kind in _CONTAINERS else ()
    depth += type.kind != "Optional"
    return type in copied or any(is_converted(t, copied, depth) for t in parts)


def converted(
    value: ast.expr,
    type: Type,
    copied: Container[Type],
    class_of: Callable[[Type], ast.expr],
    depth: int = 0,
) -> ast.expr:
    def inner(part: ast.expr, item: Type) -> ast.expr:
        return converted(part, item, copied, class_of, depth + (type.kind != "Optional"))

    has_converted_items = any(is_converted(item, copied, depth + 1) for item in type.items)
    item, key = name(f"item{depth or ''}"), name(f"key{depth or ''}")
    match type.kind if is_converted(type, copied, depth) else None:
        case None:
            return value
        case "DeviceObj":
            return template("torch.device(_0)", value)
        case "Enum":
            return template("_1(getattr(_0, 'value', _0))", value, class_of(type))
        case "Optional":
            return template("None if _0 is None else _1", value, inner(value, type.items[0]))
        case "Tuple" if has_converted_items:
            items = [inner(template(f"_0[{i}]", value), each) for i, each in enumerate(type.items)]
            return call(class_of(type), items) if type.fields else ast.Tuple(items, ast.Load())
        case "Tuple":
            return template("_1(*_0)", value, class_of(type))
        case "List" if has_converted_items:
            return template("[_1 for _2 in _0]", value, inner(item, type.items[0]), item)
        case "Dict" if has_converted_items:
            parts = value, inner(item, type.items[1]), key, item
            return template("{_2: _1 for _2, _3 in _0.items()}", *parts)
    return call(name(type.kind.lower()), [value])


def spell(op: Op, args: list[ast.expr]) -> ast.expr | ast.stmt | None:
    match op:
        case Call():
            return _call(op, args)
        case Iteration():
            return _iteration(op, args)
        case Indexing():
            return _indexing(op, args)
        case Op("py::range"):
            return call(name("range"), args)
        case Op("py::from_code" | "py::to_code"):
            return call(name(op.kind.removeprefix("py::")), [args[0], name(op.name)])
        case Op("py::assert_not_none"):
            return statement("assert _0 is not None", *args)
        case Op("py::isinstance"):
            classes = " | ".join(f"_{index}" for index in range(1, len(args)))
            return template(f"isinstance(_0, {classes})", *args)
        case Op("py::concatenate"):
            pairs = zip(op.inputs, args, strict=True)
            items = [ast.Starred(a, ast.Load()) if v.type.kind == "List" else a for v, a in pairs]
            return ast.List(items, ast.Load())
        case Op("py::in" | "py::not_in") if not op.has_whole_characters:
            args = [template("bytewise(_0)", arg) for arg in args]
    return template(_EXPRESSIONS[op.kind], *args) if op.kind in _EXPRESSIONS else None
