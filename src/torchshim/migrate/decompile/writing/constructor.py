"""Finds the parameters of a constructor that must build each of several modules."""

from __future__ import annotations

import ast
import collections
from typing import NamedTuple

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.names import Names, identifier_from
from torchshim.migrate.decompile.writing.recipes import Recipe
from torchshim.migrate.decompile.writing.symbols import signature

_RESERVED = ("self", "torch", "nn", "range", "super", "setattr", "type", "math", "l")
_MOST_PARAMETERS = 10


class _Parameter(NamedTuple):
    """`values` has the argument for each module."""

    values: list[Recipe]
    default: Recipe | None


def _default(values: list[Recipe]) -> Recipe | None:
    usual, count = collections.Counter(values).most_common(1)[0]
    return usual if usual.is_immutable and count > max(2, len(values) / 2) else None


class Constructor:
    """One constructor for several modules. `members` has the code that builds each member."""

    def __init__(self, modules: list[dict[str, Recipe]]) -> None:
        self._parameters: dict[str, _Parameter] = {}
        self.members = self._members(modules, takes_layers=False)
        if len(self._parameters) > _MOST_PARAMETERS:
            self._parameters = {}
            self.members = self._members(modules, takes_layers=True)

    def _members(self, modules: list[dict[str, Recipe]], takes_layers: bool) -> dict[str, ast.expr]:
        first = modules[0]
        # An attribute gives a parameter a better name than a layer or a tensor's size does.
        order = sorted(first, key=lambda name: (bool(first[name].parts), first[name].is_tensor))
        written = {
            name: self._common([each[name] for each in modules], [name], takes_layers)
            for name in order
        }
        members = {name: written[name] for name in first}
        text = " ".join(map(ast.dump, members.values()))
        by_first_use = sorted(
            self._parameters, key=lambda n: text.find(repr(syntax.verbatim(n).id))
        )
        self._parameters = {name: self._parameters[name] for name in by_first_use}
        return members

    def _common(self, recipes: list[Recipe], labels: list[str], is_whole: bool = False) -> ast.expr:
        """Code for all of the recipes at once, with a parameter wherever they differ."""
        first = recipes[0]
        if all(recipe == first for recipe in recipes):
            return first.written()
        given = [first.defaults | dict(recipe.parts) for recipe in recipes]
        wanted = dict.fromkeys(label for recipe in recipes for label, _ in recipe.parts)
        are_alike = all(recipe.kind == first.kind for recipe in recipes)
        if (
            (is_whole and not first.is_tensor)
            or not are_alike
            or any(wanted.keys() - each.keys() for each in given)
        ):
            return syntax.verbatim(self._parameter(recipes, labels))
        return first.write(
            {
                label: self._common([each[label] for each in given], [*labels, label])
                for label in wanted
            }
        )

    def _parameter(self, values: list[Recipe], labels: list[str]) -> str:
        # One layer or list must not end up in two places.
        if all(value.is_immutable for value in values):
            for name, parameter in self._parameters.items():
                if parameter.values == values:
                    return name
        words = [label.strip("<>_") for label in labels]
        words = [word for word in words if not word.isdigit()] or ["layer"]
        words[-1] = "layer" if words[-1] == "layers" and labels[-1].isdigit() else words[-1]
        names, short = Names([*self._parameters, *_RESERVED]), identifier_from(words[-1])
        name = names.new("_".join(words[-2:]) if short in names.taken else short)
        self._parameters[name] = _Parameter(values, _default(values))
        return name

    @property
    def defaults(self) -> dict[str, Recipe]:
        return {name: each.default for name, each in self._parameters.items() if each.default}

    def signature(self) -> ast.arguments:
        defaults = self.defaults
        arguments = signature(
            ["self", *(n for n in self._parameters if n not in defaults), *defaults]
        )
        arguments.defaults = [default.written() for default in defaults.values()]
        return arguments

    def arguments(self, position: int) -> tuple[tuple[str, Recipe], ...]:
        """The arguments that build the module at this position."""
        return tuple(
            (name, each.values[position])
            for name, each in self._parameters.items()
            if each.values[position] != each.default
        )
