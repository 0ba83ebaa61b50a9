"""Combines layouts, by giving each column a route: an array from dataset rows to its own rows."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from torchshim.data.adapters.planner import Planner
from torchshim.data.columns import Column
from torchshim.data.indices import as_rows, look_up
from torchshim.data.layout import Layout, Record, RowCheck, Structure, kind_of
from torchshim.data.refusal import NotNative


def _with_route(whole: Layout, indices: Any, planner: Planner) -> Layout:
    given = as_rows(indices)
    if given is None or (given.size and not -whole.rows <= given.min() <= given.max() < whole.rows):
        raise NotNative("a Subset has indices that name no row", "Check its indices.")
    if whole.kinds is not None and given.size and given.min() < 0:
        raise NotNative("a Subset has negative indices", "Count them from the start.")
    rows = np.where(given < 0, given + whole.rows, given) if (given < 0).any() else given
    routes = {id(column.route): column.route for column in whole.columns}
    picked = {key: rows if route is None else route[rows] for key, route in routes.items()}
    columns = [column._replace(route=picked[id(column.route)]) for column in whole.columns]
    checks: list[RowCheck] = []
    if not isinstance(indices, (tuple, range)):
        checks.append(lambda batch: look_up(indices, batch.tobytes()) == given[batch].tobytes())
        if isinstance(indices, list) and all(type(index) is int for index in indices[:1]):
            copy = indices.copy()  # comparing lists is ten times as fast as converting again
            planner.at_each_pass.append(lambda: indices == copy)
        else:
            planner.at_each_pass.append(lambda: np.array_equal(as_rows(indices), given))  # type: ignore[arg-type]
    if whole.checks:
        checks.append(lambda batch: all(check(rows[batch]) for check in whole.checks))
    return whole._replace(columns=columns, rows=len(rows), picks=(), checks=tuple(checks))


def with_routes(layout: Layout, planner: Planner) -> Layout:
    """Copies the `Subset` indices into the columns' routes, as joins and C++ threads require."""
    for indices in reversed(layout.picks):
        layout = _with_route(layout, indices, planner)
    return layout


def _renumbered(structure: Structure, first: int) -> Structure:
    if isinstance(structure, int):
        return first + structure
    if isinstance(structure, list):
        return [_renumbered(field, first) for field in structure]
    if isinstance(structure, Record):
        return structure._replace(fields=_renumbered(structure.fields, first))
    return {name: _renumbered(field, first) for name, field in structure.items()}


def side_by_side(
    datasets: Sequence[Any], names: Sequence[Hashable] | None, planner: Planner
) -> Layout:
    """One layout whose fields are these datasets, which must have equal lengths."""
    layouts = list(map(planner.layout_of, datasets))
    if any(layout.program for layout in layouts):
        raise NotNative(
            "a StackDataset holds a dataset that does more than to pick rows",
            "Return all fields from one dataset.",
        )
    fields = [with_routes(layout, planner) for layout in layouts]
    if len({field.rows for field in fields}) != 1:
        raise NotNative("its fields differ in length", "Give them equally many rows.")
    structures, columns = [], list[Column]()
    for field in fields:
        structures.append(_renumbered(field.structure, len(columns)))
        columns += field.columns
    structure = dict(zip(names, structures, strict=True)) if names else structures
    checks = tuple(check for field in fields for check in field.checks)
    layout = Layout(structure, columns, fields[0].rows, (), checks)
    if any(field.kinds for field in fields):
        layout = layout._replace(kinds=tuple(kind for field in fields for kind in kinds_of(field)))
    return layout


def kinds_of(layout: Layout) -> tuple[Any, ...]:
    if layout.kinds is not None:
        return layout.kinds
    parts = (column.parts[0] for column in layout.columns)
    return tuple(kind_of(part[0]) if len(part) else None for part in parts)
