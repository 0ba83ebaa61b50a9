"""Writes one class for all modules with equal code. Their differences become arguments."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.analyses.equality import Equality
from torchshim.migrate.decompile.ir import TENSOR, Class, Instance, Type
from torchshim.migrate.decompile.writing import recipes
from torchshim.migrate.decompile.writing.constructor import Constructor
from torchshim.migrate.decompile.writing.declarations import attribute_declarations
from torchshim.migrate.decompile.writing.functions import Functions
from torchshim.migrate.decompile.writing.recipes import Recipe
from torchshim.migrate.decompile.writing.storage import Storage
from torchshim.migrate.decompile.writing.symbols import (
    class_definition,
    function_definition,
    signature,
)

_LAYERS = "<layers>"


def _is_plain_container(cls: Class) -> bool:
    """Whether it adds nothing to its base class."""
    has_more = cls.methods or cls.constants or len(cls.child_names) < len(cls.members)
    return cls.name == cls.base and cls.base != "Module" and not has_more


def _takes_layers(cls: Class) -> bool:
    return cls.base in ("Sequential", "ModuleList", "ParameterList") and cls.is_numbered


def _is_tensor(type: Type) -> bool:
    return type == TENSOR or (type.kind == "Optional" and type.items[0] == TENSOR)


def _holds_tensors(type: Type, seen: frozenset[Class] = frozenset()) -> bool:
    if type.cls is not None:
        inner = (member.type for member in type.cls.members.values())
        is_new = not type.cls.is_module and type.cls not in seen
        return is_new and any(_holds_tensors(each, seen | {type.cls}) for each in inner)
    return type == TENSOR or any(_holds_tensors(item, seen) for item in type.items)


def _is_frozen(module: Instance) -> bool:
    """Whether it has parameters, and none of them requires grad."""
    learns = {
        value.requires_grad
        for _, each in module.named_modules()
        for name, value in each.fields.items()
        if each.cls.members[name].role == "parameter" and value is not None
    }
    return learns == {False}


def _is_empty(cls: Class) -> bool:
    """Whether it is one of torch's layers that a trace never called, and kept nothing of."""
    is_stock = cls.qualified_name.startswith("torch.nn.")
    return is_stock and cls.base == "Module" and not (cls.methods or cls.members or cls.constants)


@dataclass(eq=False)
class _Group:
    """The modules of one class in `model.py`, each with its position among them."""

    positions: dict[Instance, int] = field(default_factory=dict)


class Modules:
    def __init__(
        self, root: Instance, equality: Equality, functions: Functions, storage: Storage
    ) -> None:
        self._root, self._symbols, self._values = root, functions.values.symbols, functions.values
        self._functions, self._storage = functions, storage
        self._groups: dict[Instance, _Group] = {}
        self.recipe: Callable[[Instance], Recipe] = functools.cache(self._recipe)
        self._height: Callable[[Instance], int] = functools.cache(self._measure_height)
        self._constructor: Callable[[_Group], Constructor] = functools.cache(self._constructor_of)
        groups: dict[tuple[int, ...], _Group] = {}
        for module in dict.fromkeys(each for _, each in root.named_modules(into_layers=False)):
            cls = module.cls
            if module.layer is None and not _is_plain_container(cls) and not _is_empty(cls):
                # Group by height in the module tree, so that no constructor depends on itself. A
                # class without methods is also grouped by its number of layers, so that it can
                # build them itself.
                length = 0 if cls.methods else len(module.children)
                key = equality.of_class(cls), self._height(module), length
                group = self._groups[module] = groups.setdefault(key, _Group())
                group.positions[module] = len(group.positions)

    @property
    def has_root_class(self) -> bool:
        return self._root in self._groups

    def _measure_height(self, module: Instance) -> int:
        children = () if module.layer else module.children.values()
        below = max(map(self._height, children), default=0)
        return below + (module.layer is None and not _is_plain_container(module.cls))

    def _recipe(self, module: Instance) -> Recipe:
        if module.layer is not None:
            return recipes.stock_layer(module.layer, _is_frozen(module))
        if (group := self._groups.get(module)) is None:
            children = {name: self._value(module, name) for name in module.fields}
            if _is_empty(module.cls):
                return recipes.fixed(syntax.template("nn.Module()"))
            build = (
                recipes.numbered_container if _takes_layers(module.cls) else recipes.named_container
            )
            return build(module.cls.base, children)
        cls = self._symbols.reference(group, module.cls.name, lambda id: self._define(group, id))
        constructor = self._constructor(group)
        return Recipe(
            group,
            constructor.arguments(group.positions[module]),
            lambda given: syntax.call(syntax.clone(cls), keywords=given),
            constructor.defaults,
        )

    def _value(self, module: Instance, name: str) -> Recipe:
        role, value = module.cls.members[name].role, module.fields[name]
        if role == "module":
            return self.recipe(value)
        if isinstance(value, torch.Tensor):
            return recipes.initial_tensor(name, value, role)
        is_stored = self._storage.is_stored(module, name)
        return recipes.fixed(
            syntax.name("SET_BY_BUILD") if is_stored else self._values.value(value)
        )

    def _slots(self, module: Instance) -> dict[str, Recipe]:
        cls = module.cls
        slots = {name: self._value(module, name) for name in module.fields}
        slots |= {name: recipes.fixed(self._values.value(v)) for name, v in cls.constants.items()}
        if _takes_layers(cls):
            layers = {name: slots.pop(name) for name in module.children}
            slots = {_LAYERS: recipes.layer_list(layers), **slots}
        return slots

    def _constructor_of(self, group: _Group) -> Constructor:
        return Constructor([self._slots(module) for module in group.positions])

    def _initialiser(self, cls: Class, group: _Group) -> list[ast.stmt]:
        constructor, receiver = self._constructor(group), syntax.verbatim("self")
        start = syntax.call(syntax.template("super().__init__"))
        body: list[ast.stmt] = [ast.Expr(start)]
        for name, value in constructor.members.items():
            if name == _LAYERS:
                start.args = recipes.container_arguments(cls.base, value)
            else:
                body.append(_store(cls, name, value))
        if self._root in group.positions:
            body += self._storage.ties(receiver)
            for kind, name in cls.hooks:
                hook = syntax.attribute(syntax.template("type(_0)", receiver), name)
                body.append(syntax.statement(f"_0.register_{kind}(_1)", receiver, hook))
        if len(body) == 1 and not start.args:
            return []
        return [function_definition("__init__", constructor.signature(), body)]

    def _define(self, group: _Group, identifier: str) -> list[ast.stmt]:
        cls = next(iter(group.positions)).cls
        constructor = self._initialiser(cls, group)
        methods, afterwards = self._functions.methods(cls, identifier)
        body = [
            *attribute_declarations(cls, self._values.annotation),
            *constructor,
            *methods,
            *_conversion(cls),
        ]
        return [class_definition(identifier, f"nn.{cls.base}", body), *afterwards]


def _store(cls: Class, name: str, value: ast.expr) -> ast.stmt:
    receiver, member = syntax.verbatim("self"), cls.members.get(name)
    parts = receiver, syntax.literal(name), value
    if member is not None and member.role == "buffer":
        return syntax.statement("_0.register_buffer(_1, _2)", *parts)
    if member is not None and member.role == "attribute" and _is_tensor(member.type):
        return syntax.statement("_0.register_buffer(_1, _2, persistent=False)", *parts)
    if cls.base == "ModuleDict" and member is not None and member.role == "module":
        return syntax.statement("_0[_1] = _2", *parts)
    return syntax.assign(syntax.attribute(receiver, name), value)


def _conversion(cls: Class) -> list[ast.stmt]:
    """An `_apply` through which `.to()` reaches tensors in containers, and spares plain ones."""
    receiver, change, recurse = map(syntax.verbatim, ("self", "fn", "recurse"))

    def at_least(dtype: torch.dtype | None, *tensors: ast.expr) -> ast.expr:
        parts = [syntax.literal(dtype), syntax.clone(change), *tensors]
        return change if dtype is None else syntax.call(syntax.name("at_least"), parts)

    body, spared = list[ast.stmt](), dict[torch.dtype, list[ast.expr]]()
    for name, member in cls.members.items():
        place = syntax.attribute(receiver, name)
        if _holds_tensors(member.type) and not _is_tensor(member.type):
            mapped = syntax.template("map_tensors(_0, _1)", at_least(member.least_dtype), place)
            body.append(syntax.assign(place, mapped))
        elif member.least_dtype is not None:
            spared.setdefault(member.least_dtype, []).append(place)
    body += [syntax.statement("_0 = _1", change, at_least(d, *each)) for d, each in spared.items()]
    arguments = signature(["self", "fn", "recurse"])
    arguments.defaults = [ast.Constant(True)]
    last = syntax.statement("return super()._apply(_0, _1)", change, recurse)
    return [function_definition("_apply", arguments, [*body, last])] if body else []
