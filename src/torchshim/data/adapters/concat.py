"""`ConcatDataset`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchshim._common.numpy_arrays import Array
from torchshim.data.adapters.planner import Planner
from torchshim.data.adapters.routes import kinds_of, with_routes
from torchshim.data.columns import Column
from torchshim.data.dataset_snapshot import DatasetSnapshot
from torchshim.data.indices import MAX_SPELLED_OUT_ROWS
from torchshim.data.layout import Layout, RowCheck
from torchshim.data.layout_reader import LayoutReader
from torchshim.data.program import Program, Source
from torchshim.data.refusal import NotNative

_MAX_UNLIKE_PIECES = 16  # each adds a fixed cost to every batch
_SAME_FIELDS = "Give all of them the same fields, types, dtypes and shapes."


def _row_kind(part: Any) -> object:
    """The properties that all parts of one column must share."""
    if isinstance(part, np.ndarray):
        return part.dtype.name, part.shape[1:], "cpu", False
    is_lazy = part.is_conj() or part.is_neg()
    return str(part.dtype).removeprefix("torch."), tuple(part.shape[1:]), str(part.device), is_lazy


def _joined_route(pieces: Sequence[Column]) -> Array | None:
    if all(piece.route is None for piece in pieces):
        return None
    routes, first = [], 0
    for parts, route, _ in pieces:
        rows = sum(map(len, parts))
        if route is None and rows > MAX_SPELLED_OUT_ROWS:
            raise NotNative("it joins a Subset with a very long dataset", "Split it after joining.")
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


def _have_like_columns(pieces: Sequence[Layout]) -> bool:
    program = pieces[0].program
    for piece in pieces:
        if len(piece.columns) != len(pieces[0].columns) or bool(program) != bool(piece.program):
            return False
        if program and piece.program and not program.does_the_same_as(piece.program):
            return False
    return all(
        len({(_row_kind(part), column.dtype) for column in alike for part in column.parts}) == 1
        for alike in zip(*(piece.columns for piece in pieces), strict=True)
    )


def _with_joined_columns(pieces: Sequence[Layout], starts: Array) -> Layout:
    routes: dict[object, Array | None] = {}
    columns = []
    for alike in zip(*(piece.columns for piece in pieces), strict=True):
        key = tuple((id(route), sum(map(len, parts))) for parts, route, _ in alike)
        if key not in routes:
            routes[key] = _joined_route(alike)
        parts = tuple(part for column in alike for part in column.parts)
        columns.append(Column(parts, routes[key], alike[0].dtype))
    proofs = tuple(proof for piece in pieces for proof in piece.proofs)
    checks = [piece.checks for piece in pieces]
    check = functools.partial(_check_pieces, checks, starts)
    return pieces[0]._replace(
        columns=columns, rows=int(starts[-1]), checks=(check,) * any(checks), proofs=proofs
    )


class _Pieces(Source):
    """Lets each concatenated dataset build its rows of a batch, and merges them in batch order."""

    def __init__(self, pieces: Sequence[Layout], starts: Array) -> None:
        self._readers, self._starts = list(map(LayoutReader, pieces)), starts
        self.draws = np.array([piece.program.draws if piece.program else 0 for piece in pieces])

    def count_draws(self, rows: Array) -> Array:
        counts: Array = self.draws.take(self._starts[1:].searchsorted(rows, "right"), mode="clip")
        return counts

    def __call__(self, *arguments: Any) -> list[Any]:
        rows, draws = arguments
        owners = self._starts[1:].searchsorted(rows, "right")
        places, parts = [], []
        for number, reader in enumerate(self._readers):
            if len(own := (owners == number).nonzero()[0]):
                words = draws[own] if self.draws[number] else None
                parts.append(reader.fields((rows[own] - self._starts[number]).tobytes(), words))
                places.append(own)
        if len(parts) == 1:
            return parts[0]
        return [_merged(alike, places, len(rows)) for alike in zip(*parts, strict=True)]

    def copied(self, snapshot: DatasetSnapshot) -> _Pieces:
        return _Pieces([reader.layout.copied(snapshot) for reader in self._readers], self._starts)


def _merged(parts: Sequence[Any], places: Sequence[Array], rows: int) -> Any:
    first = parts[0]
    if isinstance(first, torch.Tensor):
        batch = first.new_empty((rows, *first.shape[1:]))
        lines = batch.view(rows, -1).view(torch.uint8).numpy()  # as bytes, for any dtype
        for part, own in zip(parts, places, strict=True):
            lines[own] = part.view(len(own), -1).view(torch.uint8).numpy()
        return batch
    items = [item for part in parts for item in part]
    return type(first)(map(items.__getitem__, np.concatenate(places).argsort().tolist()))


def _with_separate_pieces(pieces: Sequence[Layout], starts: Array) -> Layout:
    kinds = kinds_of(pieces[0])
    if len(pieces) > _MAX_UNLIKE_PIECES:
        cause = f"it joins more than {_MAX_UNLIKE_PIECES} datasets that are not read alike"
        raise NotNative(cause, "Join their data in one dataset.")
    if any(piece.program and piece.program.count_draws for piece in pieces):
        raise NotNative("it joins joined datasets with random transforms", "Join them all at once.")
    if any(issubclass(kind[0], (list, tuple, dict)) for kind in kinds):
        raise NotNative("it joins datasets whose rows hold lists or dicts", "Return tensors.")
    reader, made = _Pieces(pieces, starts), Program.FIRST_COLUMN + len(kinds)
    picking = [(list.__getitem__, (made, Program.FIRST_COLUMN + i)) for i in range(len(kinds))]
    program = Program(
        list(range(len(kinds))),
        [(reader, (Program.ROWS, Program.DRAWS)), *picking],
        range(made + 1, made + 1 + len(kinds)),
        int(reader.draws.max()),
        reader.count_draws if np.ptp(reader.draws) else None,
    )
    row_bytes = max(map(Layout.bytes_per_row, pieces))
    return Layout(pieces[0].structure, [], int(starts[-1]), (), (), program, kinds, (), row_bytes)


def describe(dataset: Any, planner: Planner) -> Layout:
    pieces = list(map(planner.layout_of, planner.members(dataset, "datasets")))
    starts = np.array([0, *planner.members(dataset, "cumulative_sizes")])
    lengths = [len(piece.picks[0]) if piece.picks else piece.rows for piece in pieces]
    if lengths != np.diff(starts).tolist():
        raise NotNative("a dataset has changed its length since it was joined", "Join them again.")
    is_translated = any(piece.kinds is not None for piece in pieces)
    # As text, so that the order of a dict's keys counts.
    fields = {repr((piece.structure, is_translated and kinds_of(piece))) for piece in pieces}
    if len(fields) == 1 and _have_like_columns(pieces):
        layout = _with_joined_columns([with_routes(piece, planner) for piece in pieces], starts)
        return layout._replace(kinds=kinds_of(pieces[0])) if is_translated else layout
    if len(fields) == 1 and is_translated:
        return _with_separate_pieces(pieces, starts)
    raise NotNative("the parts of a ConcatDataset have different rows", _SAME_FIELDS)
