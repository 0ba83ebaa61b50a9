"""Decides what goes into `weights.pt`, and writes the statements that put it in its place."""

from __future__ import annotations

import ast
import collections
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.ir import EnumValue, Instance, TupleValue, leaves
from torchshim.migrate.decompile.names import Names
from torchshim.migrate.decompile.writing import calls
from torchshim.migrate.decompile.writing.values import Values

Path = tuple[str, ...]
_MOST_ITEMS_WRITTEN = 100


def _contents(value: Any, seen: set[Instance]) -> Iterator[Any]:
    """As `leaves`, and through script objects too."""
    for leaf in leaves(value):
        yield leaf
        if isinstance(leaf, Instance) and not leaf.cls.is_module and leaf not in seen:
            seen.add(leaf)
            yield from _contents(list(leaf.fields.values()), seen)


def _is_data(value: Any) -> bool:
    """Whether `torch.load(weights_only=True)` can read it."""
    if isinstance(value, dict):
        return all(map(_is_data, [*value, *value.values()]))
    if isinstance(value, (list, tuple)):
        return all(map(_is_data, value))
    if isinstance(value, Instance):
        return value.cls.is_native
    return not isinstance(value, (EnumValue, TupleValue))


def _is_bulky(value: Any) -> bool:
    found = list(itertools.islice(_contents(value, set()), _MOST_ITEMS_WRITTEN + 1))
    natives = (isinstance(leaf, Instance) and leaf.cls.is_native for leaf in found)
    tensors = (isinstance(leaf, torch.Tensor) for leaf in found)
    return len(found) > _MOST_ITEMS_WRITTEN or any(tensors) or any(natives)


class Storage:
    """`weights` maps each dotted name to what `setattr` puts there.

    `assignments` take out of it what needs more than that, and `ties` share modules and parameters.
    """

    def __init__(self, root: Instance, values: Values) -> None:
        self.weights: dict[str, Any] = {}
        self.assignments: list[ast.stmt] = []
        self.has_natives = False
        self._root, self._values = root, values
        self._first_path: dict[Instance | int, Path] = {}
        self._ties: list[tuple[Path, Path]] = []
        self._parameters: dict[int, torch.nn.Parameter] = {}
        self._detached: dict[int, torch.Tensor] = {}
        self._variables: dict[Instance, ast.expr] = {}
        self._names = Names()
        modules = list(self._unique_modules((), root))
        held = _contents([list(module.fields.values()) for _, module, _ in modules], set())
        self._holders = collections.Counter(leaf for leaf in held if isinstance(leaf, Instance))
        for path, module, _ in modules:
            self._store_parameters(path, module)
        for path, module, is_stock in modules:
            self._store_others(path, module, is_stock)

    def is_stored(self, value: Any) -> bool:
        """Whether `build` sets an attribute with this value, and not the constructor."""
        objects = (leaf for leaf in _contents(value, set()) if isinstance(leaf, Instance))
        return _is_bulky(value) or any(self._holders[each] > 1 for each in objects)

    def ties(self, receiver: ast.expr) -> list[ast.stmt]:
        places = (
            [calls.member(receiver, self._root.cls, path) for path in tie] for tie in self._ties
        )
        return [syntax.assign(*pair) for pair in places]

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
                self._put(place, self._parameters.setdefault(id(tensor), parameter))
                if (first := self._first_path.setdefault(id(tensor), place)) != place:
                    self._ties.append((place, first))

    def _store_others(self, path: Path, module: Instance, is_stock: bool) -> None:
        for name, value in module.fields.items():
            role = module.cls.members[name].role
            if role in ("parameter", "module") or (is_stock and role != "buffer"):
                continue
            if isinstance(value, torch.Tensor) and value.is_mkldnn:
                dense = self._taken(".".join((*path, name)), value.detach().to_dense())
                self._assign((*path, name), syntax.template("_0.to_mkldnn()", dense))
            elif isinstance(value, torch.Tensor):
                self._put((*path, name), self._plain(value))
            elif self.is_stored(value) and _is_data(value):
                self._put((*path, name), self._data(value))
            elif self.is_stored(value):
                self._assign((*path, name), self._expression(".".join((*path, name)), value))

    def _plain(self, tensor: torch.Tensor) -> torch.Tensor:
        detached = tensor.detach().requires_grad_(tensor.requires_grad and tensor.is_leaf)
        return self._detached.setdefault(id(tensor), detached)

    def _data(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return (
                self._parameters[id(value)] if id(value) in self._parameters else self._plain(value)
            )
        if isinstance(value, Instance):
            self.has_natives = True
            state = self._data(value.fields["state"])
            return {"__class__": f"__torch__.{value.cls.qualified_name}", "state": state}
        if isinstance(value, dict):
            return {self._data(key): self._data(item) for key, item in value.items()}
        return type(value)(map(self._data, value)) if isinstance(value, (list, tuple)) else value

    def _put(self, path: Path, data: Any) -> None:
        if any("." in name for name in path):
            self._assign(path, self._taken(".".join(path), data))
        else:
            self.weights[".".join(path)] = data

    def _assign(self, path: Path, value: ast.expr) -> None:
        place = calls.member(syntax.verbatim("model"), self._root.cls, path)
        self.assignments.append(syntax.assign(place, value))

    def _taken(self, stem: str, data: Any) -> ast.expr:
        key = next(k for n in itertools.count() if (k := f"{stem}:{n}") not in self.weights)
        self.weights[key] = data
        return syntax.template("_0.pop(_1)", syntax.verbatim("weights"), syntax.literal(key))

    def _expression(self, stem: str, value: Any) -> ast.expr:
        def stored(part: Any) -> ast.expr | None:
            if _is_data(part):
                return self._taken(stem, self._data(part)) if _is_bulky(part) else None
            if not isinstance(part, Instance) or self._holders[part] < 2:
                return None
            if part not in self._variables:
                made = self._values.script_object(
                    part, lambda item: self._values.value(item, stored)
                )
                self._variables[part] = syntax.verbatim(self._names.new("shared"))
                self.assignments.append(syntax.assign(syntax.clone(self._variables[part]), made))
            return syntax.clone(self._variables[part])

        return self._values.value(value, stored)
