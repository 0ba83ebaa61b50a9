"""`is`, `isinstance`, and the comparison of enums, devices and dtypes."""

from __future__ import annotations

import ast

from torchshim.migrate.decompile.ir import Op, Type, TypeCheck
from torchshim.migrate.decompile.operators.numbers import COMPARISONS
from torchshim.migrate.decompile.syntax import template

_COMPARED_BY_VALUE = {"Enum", "DeviceObj", "ScalarType", "Layout", "MemoryFormat", "QScheme"}
_HAVE_IDENTITY = {"Tensor", "List", "Dict", "Class", "Interface", "Bool", "None"}
_PYTHON_CLASSES = {
    **{name: name for name in ("int", "float", "bool", "complex", "str", "list", "tuple")},
    "Tensor": "Tensor",
    "Device": "torch.device",
    "NoneType": "type(None)",
    "Any": "object",
}
_GENERIC_CLASSES = {"List": "list", "Dict": "dict", "Tuple": "tuple"}


def _alternatives(type: Type) -> list[Type]:
    if type.kind not in ("Optional", "Union"):
        return [type]
    return [each for item in type.items for each in _alternatives(item)]


def _identity(op: Op, args: list[ast.expr]) -> ast.expr:
    is_negated = op.kind == "aten::__isnot__"
    kinds = [{each.kind for each in _alternatives(var.type)} for var in op.inputs]
    shared = kinds[0] & kinds[1] if "Any" not in kinds[0] else kinds[1]
    if shared <= _HAVE_IDENTITY and ("Any" not in kinds[1] or kinds[0] <= _HAVE_IDENTITY):
        return template("_0 is not _1" if is_negated else "_0 is _1", *args)
    if len((kinds[0] | kinds[1]) - {"None"}) == 1 and shared <= {
        "Int",
        "Float",
        "DeviceObj",
        "None",
    }:
        return template("_0 != _1" if is_negated else "_0 == _1", *args)
    raise op.refusal("whether two such values are one object depends on the interpreter")


def _pattern(op: Op, annotation: ast.expr) -> str:
    """A type as `support.has_type` takes it."""
    if isinstance(annotation, ast.Name) and annotation.id in _PYTHON_CLASSES:
        return _PYTHON_CLASSES[annotation.id]
    if isinstance(annotation, ast.Subscript) and isinstance(annotation.value, ast.Name):
        generic, inner = annotation.value.id, annotation.slice
        items = [_pattern(op, e) for e in (inner.elts if isinstance(inner, ast.Tuple) else [inner])]
        if generic == "List":
            return f"[{items[0]}]"
        if generic == "Dict":
            return f"{{{items[0]}: {items[1]}}}"
        if generic == "Tuple":
            return f"({''.join(f'{item}, ' for item in items)})"
        if generic in ("Optional", "Union") and all(item[0] not in "[{(" for item in items):
            return " | ".join([*items, "None"] if generic == "Optional" else items)
    raise op.refusal(f"a check for the type {ast.unparse(annotation)} is not supported")


def _instance_check(op: TypeCheck, args: list[ast.expr]) -> ast.expr:
    possible = [each.kind for each in _alternatives(op.inputs[0].type)]
    classes, patterns = [], []
    for text in op.types:
        try:
            annotation = ast.parse(text, mode="eval").body
        except SyntaxError:
            raise op.refusal(f"a check for the type {text} is not supported") from None
        generic = text.partition("[")[0]
        if "Any" not in possible and possible.count(generic) == 1 and generic in _GENERIC_CLASSES:
            classes.append(_GENERIC_CLASSES[generic])
        elif text in _PYTHON_CLASSES and not (text == "int" and {"Bool", "Any"} & set(possible)):
            classes.append(_PYTHON_CLASSES[text])
        else:
            patterns.append(_pattern(op, annotation))
    checks = [f"has_type(_0, {pattern})" for pattern in patterns]
    if classes:
        wanted = classes[0] if len(classes) == 1 else f"({', '.join(classes)})"
        checks.insert(0, f"isinstance(_0, {wanted})")
    return template(" or ".join(checks) or "False", *args)


def spell(op: Op, args: list[ast.expr]) -> ast.expr | None:
    if op.kind in ("aten::__is__", "aten::__isnot__"):
        return _identity(op, args)
    if isinstance(op, TypeCheck):
        return _instance_check(op, args)
    if op.kind == "prim::id":
        return template("0 if _0 is None else id(_0)", *args)
    if op.kind in ("aten::eq", "aten::ne") and op.inputs[0].type.kind in _COMPARED_BY_VALUE:
        return template(COMPARISONS[op.kind], *args)
    return None
