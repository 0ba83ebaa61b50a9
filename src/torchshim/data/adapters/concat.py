"""`ConcatDataset`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchshim._arrays import Array
from torchshim.data.adapters.layout import Guards, Layout, NotNative, RowCheck, with_routes
from torchshim.data.columns import Column
from torchshim.data.indices import MAX_SPELLED_OUT_ROWS


def _row_kind(part: Any) -> object:
    """What the parts of one column must agree in."""
    if isinstance(part, np.ndarray):
        return part.dtype.name, part.shape[1:], "cpu", False
    is_lazy = part.is_conj() or part.is_neg()
    return str(part.dtype).removeprefix("torch."), tuple(part.shape[1:]), str(part.device), is_lazy


def _joined_route(pieces: Sequence[Column]) -> Array | None:
    if all(route is None for _, route in pieces):
        return None
    routes, first = [], 0
    for parts, route in pieces:
        rows = sum(map(len, parts))
        if route is None and rows > MAX_SPELLED_OUT_ROWS:
            raise NotNative
        routes.append(first + (np.arange(rows) if route is None else route))
        first += rows
    return np.concatenate(routes, dtype=np.int64)


def _check_pieces(checks: list[tuple[RowCheck, ...]], starts: Array, batch: Array) -> bool:
    rows = np.sort(batch)
    cuts = rows.searchsorted(starts).tolist()
    return all(
        check(rows[first:end] - start)
        for own, start, first, end in zip(checks, starts, cuts, cuts[1:], strict=False)
        if first < end
        for check in own
    )


def describe(dataset: Any, guards: Guards) -> Layout:
    children, ends = guards.items(dataset, "datasets"), guards.items(dataset, "cumulative_sizes")
    pieces = [with_routes(guards.layout_of(child), guards) for child in children]
    if np.cumsum([piece.rows for piece in pieces]).tolist() != list(ends):
        raise NotNative
    # As text, so that the order of a dict's keys counts.
    if len({repr(piece.structure) for piece in pieces}) != 1:
        raise NotNative
    routes: dict[object, Array | None] = {}
    columns = []
    for column_pieces in zip(*(piece.columns for piece in pieces), strict=True):
        parts = tuple(part for piece in column_pieces for part in piece.parts)
        if len(set(map(_row_kind, parts))) > 1:
            raise NotNative
        key = tuple((id(route), sum(map(len, arrays))) for arrays, route in column_pieces)
        if key not in routes:
            routes[key] = _joined_route(column_pieces)
        columns.append(Column(parts, routes[key]))
    checks = [piece.checks for piece in pieces]
    check = functools.partial(_check_pieces, checks, np.array([0, *ends]))
    return Layout(pieces[0].structure, columns, ends[-1], (), (check,) if any(checks) else ())
