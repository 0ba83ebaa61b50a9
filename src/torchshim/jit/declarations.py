"""`c10::Type` and `torch::jit::Function`, as plain values."""

from __future__ import annotations

from typing import Any, NamedTuple


class TypeInfo(NamedTuple):
    """A TorchScript type, taken apart.

    `kind` is libtorch's name for it, such as "Tensor", "Int", "List" or "Class". `name` is the
    qualified name of a class, interface, enum or named tuple, and `items` are the contained types.
    `fields` names a named tuple's fields or an enum's members, whose values are in `values`.
    `class_type` is the `ClassType` of a class, and otherwise None.
    """

    kind: str
    name: str = ""
    items: tuple[TypeInfo, ...] = ()
    fields: tuple[str, ...] = ()
    values: tuple[Any, ...] = ()
    class_type: Any = None


class Function(NamedTuple):
    """A compiled function, or a method that is bound to no object.

    `graph` is a copy of its `Graph`, or None if it is implemented in C++. `parameters` has the
    name of each of the graph's inputs, and `defaults` their default values by name.
    """

    name: str
    graph: Any
    parameters: tuple[str, ...]
    keyword_only: tuple[str, ...]
    defaults: dict[str, Any]


def type_from(reply: tuple[Any, ...]) -> TypeInfo:
    kind, name, items, *rest = reply
    return TypeInfo(kind.removesuffix("Type"), name, tuple(map(type_from, items)), *rest)


def function_from(reply: tuple[Any, ...]) -> Function:
    name, graph, parameters, defaults = reply
    keyword_only = tuple(parameter for parameter, only in parameters if only)
    return Function(name, graph, tuple(name for name, _ in parameters), keyword_only, defaults)
