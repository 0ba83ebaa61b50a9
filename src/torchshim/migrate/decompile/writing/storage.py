"""Decides what goes into `weights.pt`."""

from __future__ import annotations

import ast
import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.ir import EnumValue, Instance, TupleValue, Type, leaves
from torchshim.migrate.decompile.writing import calls
from torchshim.migrate.decompile.writing.values import Values

Path = tuple[str, ...]
_MOST_ITEMS_WRITTEN = 100
# These belong with a quantized layer's packed weights, so they are stored too.
_CALIBRATION = ("scale", "zero_point")


def _contents(value: Any, seen: set[Instance]) -> Iterator[Any]:
    """As `leaves`, and through script objects too."""
    for leaf in leaves(value):
        yield leaf
        if isinstance(leaf, Instance) and not leaf.cls.is_module and leaf not in seen:
            seen.add(leaf)
            yield from _contents(list(leaf.fields.values()), seen)


def _mutable_parts(value: Any, seen: set[int]) -> Iterator[int]:
    """The id of each list, dict and script object in a value, once for each place that has it."""
    is_object = isinstance(value, Instance) and not value.cls.is_module
    if is_object or isinstance(value, (list, dict)):
        yield id(value)
        if id(value) in seen:
            return
        seen.add(id(value))
    parts = value.fields if is_object else value.items if isinstance(value, TupleValue) else value
    if isinstance(parts, (list, tuple, dict)):
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from _mutable_parts(part, seen)


def _may_hold_objects(type: Type) -> bool:
    is_object = type.kind in ("Class", "Interface", "Enum", "Any") or bool(type.fields)
    return is_object or any(map(_may_hold_objects, type.items))


def _is_native(value: Any) -> bool:
    return isinstance(value, Instance) and value.cls.is_native


def _is_bulky(value: Any) -> bool:
    found = list(itertools.islice(_contents(value, set()), _MOST_ITEMS_WRITTEN + 1))
    tensors = (isinstance(leaf, torch.Tensor) for leaf in found)
    return len(found) > _MOST_ITEMS_WRITTEN or any(tensors) or any(map(_is_native, found))


class Storage:
    """`weights` maps dotted names to values, with objects in the form of `persistence.packed`.

    `ties` gives the assignments that restore shared modules and parameters.
    """

    def __init__(self, root: Instance, values: Values) -> None:
        self.weights: dict[str, Any] = {}
        self.has_objects = False
        self._root, self._values = root, values
        self._first_path: dict[Instance | int, Path] = {}
        self._ties: list[tuple[Path, Path]] = []
        self._parameters: dict[int, torch.nn.Parameter] = {}
        self._detached: dict[int, torch.Tensor] = {}
        self._objects: dict[Instance, dict[None, Any]] = {}
        self._shared: dict[int, Any] = {}
        self._unnamed: list[tuple[dict[None, Any], ast.Name]] = []
        modules = list(self._unique_modules((), root))
        held = tuple(v for _, each, _ in modules for v in each.fields.values())
        self._holders = collections.Counter(_mutable_parts(held, set()))
        for path, module, _ in modules:
            self._store_parameters(path, module)
        for path, module, is_stock in modules:
            self._store_others(path, module, is_stock)

    def is_stored(self, module: Instance, name: str) -> bool:
        """Whether `build` sets this attribute, and not the constructor."""
        value = module.fields[name]
        if name in _CALIBRATION and any(map(_is_native, module.fields.values())):
            return True
        return _is_bulky(value) or any(self._holders[i] > 1 for i in _mutable_parts(value, set()))

    def ties(self, receiver: ast.expr) -> list[ast.stmt]:
        places = (
            [calls.member(receiver, self._root.cls, path) for path in tie] for tie in self._ties
        )
        return [syntax.assign(*pair) for pair in places]

    def name_classes(self, final_names: Mapping[str, str]) -> None:
        """Completes the stored objects, once their classes have their names in `model.py`."""
        for data, cls in self._unnamed:
            data[None] = final_names[cls.id], data[None][1]

    def _unique_modules(
        self, path: Path, module: Instance, is_stock: bool = False
    ) -> Iterator[tuple[Path, Instance, bool]]:
        if (first := self._first_path.setdefault(module, path)) != path:
            self._ties.append((path, first))
            return
        is_stock |= module.layer is not None
        yield path, module, is_stock
        for name, child in module.children.items():
            yield from self._unique_modules((*path, name), child, is_stock)

    def _store_parameters(self, path: Path, module: Instance) -> None:
        for name, tensor in module.fields.items():
            if module.cls.members[name].role == "parameter" and tensor is not None:
                place = (*path, name)
                parameter = torch.nn.Parameter(tensor.detach(), tensor.requires_grad)
                self.weights[".".join(place)] = self._parameters.setdefault(id(tensor), parameter)
                if (first := self._first_path.setdefault(id(tensor), place)) != place:
                    self._ties.append((place, first))

    def _store_others(self, path: Path, module: Instance, is_stock: bool) -> None:
        for name, value in module.fields.items():
            role = module.cls.members[name].role
            if role in ("parameter", "module") or (is_stock and role != "buffer"):
                continue
            self.has_objects |= _may_hold_objects(module.cls.members[name].type)
            if isinstance(value, torch.Tensor):
                self.weights[".".join((*path, name))] = self._plain(value)
            elif self.is_stored(module, name):
                self.weights[".".join((*path, name))] = self._data(value)

    def _plain(self, tensor: torch.Tensor) -> Any:
        if tensor.is_mkldnn:
            return self._object("torch.mkldnn", tensor.detach().to_dense())
        detached = tensor.detach().requires_grad_(tensor.requires_grad and tensor.is_leaf)
        return self._detached.setdefault(id(tensor), detached)

    def _object(self, cls: str | ast.Name, state: Any) -> dict[None, Any]:
        self.has_objects, data = True, {None: (cls, state)}
        if isinstance(cls, ast.Name):
            self._unnamed.append((data, cls))
        return data

    def _instance(self, instance: Instance) -> dict[None, Any]:
        if instance.cls.is_native:
            name = f"__torch__.{instance.cls.qualified_name}"
            return self._object(name, self._data(instance.fields["state"]))
        return self._object(self._values.class_of(instance), self._data(instance.fields))

    def _data(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return (
                self._parameters[id(value)] if id(value) in self._parameters else self._plain(value)
            )
        if isinstance(value, Instance):
            if value not in self._objects:
                self._objects[value] = self._instance(value)
            return self._objects[value]
        if isinstance(value, EnumValue):
            state = [value.type.values[value.type.fields.index(value.name)]]
            return self._object(self._values.global_class(value.type), state)
        if isinstance(value, TupleValue):
            return self._object(self._values.global_class(value.type), self._data([*value.items]))
        data = type(value)(map(self._data, value)) if isinstance(value, (list, tuple)) else value
        if isinstance(value, dict):
            data = {self._data(key): self._data(item) for key, item in value.items()}
        return self._shared.setdefault(id(value), data) if self._holders[id(value)] > 1 else data
