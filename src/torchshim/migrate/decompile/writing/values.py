"""Writes types and values, and defines the enums, named tuples and exceptions that they need."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from typing import Any

import torch

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.ir import (
    UNDEFINED,
    Class,
    EnumValue,
    Function,
    Instance,
    NotDecompilable,
    TupleValue,
    Type,
)
from torchshim.migrate.decompile.writing.symbols import Symbols, class_definition

_LARGEST_WRITTEN_TENSOR = 4096
_PACKED_SEQUENCE = "torch.nn.utils.rnn.PackedSequence"
_ANNOTATIONS = {
    "Tensor": "Tensor",
    "Int": "int",
    "SymInt": "int",
    "Float": "float",
    "Number": "Number",
    "Complex": "complex",
    "Bool": "bool",
    "String": "str",
    "None": "None",
    "DeviceObj": "torch.device",
    "ScalarType": "torch.dtype",
    "Layout": "torch.layout",
    "MemoryFormat": "torch.memory_format",
    "Generator": "torch.Generator",
}


def has_field_names(type: Type) -> bool:
    return bool(type.fields) and all(syntax.is_plain_name(f) and f[0] != "_" for f in type.fields)


def _tensor(tensor: torch.Tensor) -> ast.expr:
    if tensor.numel() > _LARGEST_WRITTEN_TENSOR or tensor.is_quantized or tensor.is_sparse:
        raise NotDecompilable(
            f"cannot decompile a constant {tensor.dtype} tensor of {tensor.numel():,} elements "
            "that belongs to no module"
        )
    options = {} if tensor.dtype == torch.float32 else {"dtype": syntax.literal(tensor.dtype)}
    if tensor.dim() and not tensor.any():
        return syntax.call(
            syntax.template("torch.zeros"), [*map(syntax.literal, tensor.shape)], options
        )
    return syntax.call(syntax.template("torch.tensor"), [syntax.literal(tensor.tolist())], options)


class Values:
    """`symbol` gives the name of a function or of a script class."""

    def __init__(self, symbols: Symbols, symbol: Callable[[Function | Class], ast.Name]) -> None:
        self.symbols, self.symbol = symbols, symbol

    def annotation(self, type: Type) -> ast.expr:
        items = [self.annotation(item) for item in type.items]
        if type.kind == "Enum" or type.fields:
            return self.named_type(type)
        if type.kind == "Class" and type.cls is not None:
            return syntax.template("nn.Module") if type.cls.is_module else self.class_name(type.cls)
        if type.kind in ("Optional", "Union"):
            items += [ast.Constant(None)] * (type.kind == "Optional")
            items.sort(key=lambda item: isinstance(item, ast.Constant))
            return functools.reduce(lambda a, b: ast.BinOp(a, ast.BitOr(), b), items)
        if type.kind in ("List", "Dict", "Tuple"):
            inside = items[0] if len(items) == 1 else ast.Tuple(items, ast.Load())
            return ast.Subscript(syntax.name(type.kind.lower()), inside, ast.Load())
        return (
            items[0]
            if type.kind == "Future"
            else syntax.template(_ANNOTATIONS.get(type.kind, "Any"))
        )

    def class_name(self, cls: Class) -> ast.expr:
        if not cls.is_native:
            return self.symbol(cls)
        return functools.reduce(
            syntax.attribute, cls.qualified_name.split(".")[1:], syntax.template("torch")
        )

    def named_type(self, type: Type) -> ast.expr:
        if type.name == _PACKED_SEQUENCE:
            return syntax.template("nn.utils.rnn.PackedSequence")
        name = type.name.rpartition(".")[2]
        define = self._enum if type.kind == "Enum" else self._named_tuple
        return self.symbols.reference(
            (type.name, type.fields, type.values), name, lambda id: [define(id, name, type)]
        )

    def global_class(self, type: Type) -> ast.Name:
        """As `named_type`, but always a name that `model.py` itself defines."""
        cls = self.named_type(type)
        if isinstance(cls, ast.Name):
            return cls
        name = type.name.rpartition(".")[2]
        return self.symbols.reference(name, name, lambda id: [syntax.assign(syntax.name(id), cls)])

    def _enum(self, identifier: str, name: str, type: Type) -> ast.stmt:
        members = dict(zip(type.fields, type.values, strict=True))
        if not has_field_names(type):
            made = syntax.template("Enum(_0, _1)", syntax.literal(name), syntax.literal(members))
            return syntax.assign(syntax.name(identifier), made)
        body = [
            syntax.assign(syntax.verbatim(key), syntax.literal(value))
            for key, value in members.items()
        ]
        return class_definition(identifier, "Enum", body)

    def _named_tuple(self, identifier: str, name: str, type: Type) -> ast.stmt:
        names = (
            type.fields if has_field_names(type) else [f"field{i}" for i in range(len(type.items))]
        )
        body: list[ast.stmt] = [
            ast.AnnAssign(syntax.verbatim(field), self.annotation(item), None, 1)
            for field, item in zip(names, type.items, strict=True)
        ]
        return class_definition(identifier, "NamedTuple", body)

    def exception(self, name: str) -> ast.expr:
        return self.symbols.reference(
            ("exception", name), name, lambda id: [class_definition(id, "Exception", [])]
        )

    def shared(self, value: Any, name: str) -> ast.expr:
        """A global constant for a value, so that it is made once however often the code runs."""
        key = repr(value) if isinstance(value, torch.Tensor) and not value.numel() else id(value)
        return self.symbols.reference(
            ("value", key),
            name.upper(),
            lambda id: [syntax.assign(syntax.name(id), self.value(value))],
        )

    def value(self, value: Any) -> ast.expr:
        if isinstance(value, torch.Tensor):
            return _tensor(value)
        if isinstance(value, Type):
            return self.annotation(value)
        if isinstance(value, EnumValue):
            template = "_0[_1]" if not has_field_names(value.type) else None
            cls = self.named_type(value.type)
            return (
                syntax.template(template, cls, self.value(value.name))
                if template
                else syntax.attribute(cls, value.name)
            )
        if isinstance(value, TupleValue):
            return syntax.call(self.named_type(value.type), [*map(self.value, value.items)])
        if isinstance(value, Instance):
            return self._script_object(value)
        if isinstance(value, (list, tuple)):
            return (ast.List if isinstance(value, list) else ast.Tuple)(
                [*map(self.value, value)], ast.Load()
            )
        if isinstance(value, dict):
            return ast.Dict([*map(self.value, value)], [*map(self.value, value.values())])
        return syntax.literal(None if value is UNDEFINED else value)

    def class_of(self, instance: Instance) -> ast.Name:
        if instance.cls.is_module or instance.cls.is_native:
            raise NotDecompilable(
                f"cannot decompile a {instance.cls.name} that belongs to no module"
            )
        return self.symbol(instance.cls)

    def _script_object(self, instance: Instance) -> ast.expr:
        cls, names = self.class_of(instance), _plain_constructor(instance.cls)
        if names is not None:
            return syntax.call(cls, keywords={n: self.value(instance.fields[n]) for n in names})
        return syntax.template("with_fields(_0, _1)", cls, self.value(instance.fields))


def _plain_constructor(cls: Class) -> list[str] | None:
    """The parameters of an `__init__` that only stores each one under its own name."""
    if "__init__" not in cls.methods:
        return None
    body = cls.methods["__init__"].body
    receiver, *parameters = body.inputs
    stores = [(op.kind, op.name, op.inputs) for op in body.ops[:-1]]
    expected = [("prim::SetAttr", var.hint, [receiver, var]) for var in parameters]
    names = [var.hint for var in parameters]
    return names if stores == expected and all(map(syntax.is_plain_name, names)) else None
