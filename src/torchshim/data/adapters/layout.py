"""What an adapter makes of a dataset, and what it is given to do so."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchshim._arrays import Array
from torchshim.data.columns import Column
from torchshim.data.indices import as_rows, look_up

# A batch with the number of a column in the place of each tensor.
Structure = int | list["Structure"] | dict[Hashable, "Structure"]
RowCheck = Callable[[Array], bool]


class NotNative(Exception):
    """The dataset is left to torch's own code."""


class Layout(NamedTuple):
    structure: Structure
    columns: list[Column]
    rows: int  # of the columns
    # The indices of the `Subset`s around the columns, the outermost first. They are the user's own
    # objects, to be read at each batch.
    picks: tuple[Any, ...] = ()
    # Whether the indices that were copied into the columns' routes still hold for these rows.
    checks: tuple[RowCheck, ...] = ()

    def holds_for(self, rows: bytes) -> bool:
        return all(check(np.frombuffer(rows, np.int64)) for check in self.checks)


def _are_same(now: Collection[Any], before: tuple[Any, ...]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


class Guards:
    """All that the adapters have read of a dataset, so that a change can be noticed."""

    def __init__(self, describe: Callable[[Any, Guards], Layout]) -> None:
        self._describe = describe
        self.attributes: list[tuple[object, str, object]] = []
        self.lists: list[tuple[list[Any], tuple[Any, ...]]] = []
        self.at_each_batch: list[Callable[[], bool]] = []
        self.at_each_pass: list[Callable[[], bool]] = []

    def layout_of(self, dataset: Any) -> Layout:
        return self._describe(dataset, self)

    def attribute(self, owner: object, name: str) -> Any:
        value = getattr(owner, name)
        self.attributes.append((owner, name, value))
        return value

    def items(self, owner: object, name: str) -> Any:
        """An attribute that is a short list, tuple or dict."""
        container = self.attribute(owner, name)
        if isinstance(container, list):
            self.lists.append((container, tuple(container)))
        elif isinstance(container, dict):
            keys, values = tuple(container), tuple(container.values())
            self.at_each_batch.append(
                lambda: tuple(container) == keys and _are_same(container.values(), values)
            )
        elif not isinstance(container, tuple):
            raise NotNative
        return container

    def checks_hold(self) -> bool:
        return all(check() for check in self.at_each_batch)

    def hold(self) -> bool:
        for owner, name, value in self.attributes:
            if getattr(owner, name, None) is not value:
                return False
        if self.lists and not all(itertools.starmap(_are_same, self.lists)):
            return False
        return not self.at_each_batch or self.checks_hold()

    def hold_for_a_new_pass(self) -> bool:
        return self.hold() and all(check() for check in self.at_each_pass)


def _with_route(whole: Layout, indices: Any, guards: Guards) -> Layout:
    given = as_rows(indices)
    if given is None or (given.size and not -whole.rows <= given.min() <= given.max() < whole.rows):
        raise NotNative
    rows = np.where(given < 0, given + whole.rows, given) if (given < 0).any() else given
    routes = {id(route): route for _, route in whole.columns}
    picked = {key: rows if route is None else route[rows] for key, route in routes.items()}
    columns = [Column(parts, picked[id(route)]) for parts, route in whole.columns]
    checks: list[RowCheck] = []
    if not isinstance(indices, (tuple, range)):
        checks.append(lambda batch: look_up(indices, batch.tobytes()) == given[batch].tobytes())
        if isinstance(indices, list) and all(type(index) is int for index in indices[:1]):
            copy = indices.copy()  # ten times as quick to compare as to convert again
            guards.at_each_pass.append(lambda: indices == copy)
        else:
            guards.at_each_pass.append(lambda: np.array_equal(as_rows(indices), given))  # type: ignore[arg-type]
    if whole.checks:
        checks.append(lambda batch: all(check(rows[batch]) for check in whole.checks))
    return Layout(whole.structure, columns, len(rows), (), tuple(checks))


def with_routes(layout: Layout, guards: Guards) -> Layout:
    """Copies the picks into the columns' routes, as joining datasets or using threads needs."""
    for indices in reversed(layout.picks):
        layout = _with_route(layout, indices, guards)
    return layout


def _renumbered(structure: Structure, first: int) -> Structure:
    if isinstance(structure, int):
        return first + structure
    if isinstance(structure, list):
        return [_renumbered(field, first) for field in structure]
    return {name: _renumbered(field, first) for name, field in structure.items()}


def side_by_side(
    datasets: Sequence[Any], names: Sequence[Hashable] | None, guards: Guards
) -> Layout:
    """Datasets of equal length as the fields of one."""
    fields = [with_routes(guards.layout_of(dataset), guards) for dataset in datasets]
    if len({field.rows for field in fields}) != 1:
        raise NotNative
    structures, columns = [], list[Column]()
    for field in fields:
        structures.append(_renumbered(field.structure, len(columns)))
        columns += field.columns
    structure = dict(zip(names, structures, strict=True)) if names else structures
    checks = tuple(check for field in fields for check in field.checks)
    return Layout(structure, columns, fields[0].rows, (), checks)
