"""What an adapter makes of a dataset: the columns to gather, and how they become a batch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchshim._common.numpy_arrays import Array
from torchshim.data.columns import Column, ColumnReader
from torchshim.data.dataset_snapshot import DatasetSnapshot, NoSnapshot
from torchshim.data.indices import copied_indices
from torchshim.data.program import Program

_MAX_PROVED_ROWS = 1 << 24
_PROOF_BYTES = 4 << 20


class Record(NamedTuple):
    """A container other than a list or dict. `make` builds it from a list or dict of fields."""

    make: Callable[[Any], Any]
    fields: Structure


# The nesting of a batch, with a field's number in place of each tensor.
Structure = int | list["Structure"] | dict[Hashable, "Structure"] | Record
RowCheck = Callable[[Array], bool]


class Layout(NamedTuple):
    structure: Structure
    columns: list[Column]
    rows: int  # of the columns
    # The indices of the `Subset`s around the columns, the outermost first. They are the user's own
    # objects, to be read at each batch.
    picks: tuple[Any, ...] = ()
    # Each checks, for a batch's rows, that indices copied into the columns' routes are unchanged.
    checks: tuple[RowCheck, ...] = ()
    program: Program | None = None  # without one, the fields are the columns
    # Each field's type, dtype and shape in one row, if these cannot be read from the columns.
    kinds: tuple[Any, ...] | None = None
    # Layouts that run only the program's steps that can fail, to check all rows in advance.
    proofs: tuple[Layout, ...] = ()
    row_bytes: int = 0  # bytes per row of a batch, if the columns do not show it

    def holds_for(self, rows: bytes) -> bool:
        return all(check(np.frombuffer(rows, np.int64)) for check in self.checks)

    def bytes_per_row(self) -> int:
        parts = (column.parts[0] for column in self.columns)
        return self.row_bytes or sum(math.prod(part.shape[1:]) * part.itemsize for part in parts)

    def _prove(self) -> None:
        assert self.program is not None
        reader = ColumnReader(self.columns, self.rows)
        step = max(_PROOF_BYTES // max(self.row_bytes, 64), 1)
        try:
            for first in range(0, self.rows, step):
                rows = np.arange(first, min(first + step, self.rows)).tobytes()
                self.program(reader.read(rows), rows)
        except Exception:
            raise NoSnapshot("some rows must be read in Python") from None

    def copied(self, snapshot: DatasetSnapshot) -> Layout:
        """A layout over a private copy of the data, checked in advance not to fail for any row.

        A batch that fails is read in Python, which cannot use the copy or a worker's generators.
        """
        for proof in self.proofs:
            snapshot.has_proofs, copy = True, proof.copied(snapshot)
            if proof.rows > _MAX_PROVED_ROWS:
                raise NoSnapshot("it has too many rows to check them all beforehand")
            if not snapshot.is_measuring:
                copy._prove()
        return self._replace(
            columns=[column.copied(snapshot) for column in self.columns],
            picks=() if snapshot.is_measuring else tuple(map(copied_indices, self.picks)),
            checks=(),
            proofs=(),
            program=self.program and self.program.copied(snapshot),
        )


def _built(structure: Structure, fields: Sequence[Any]) -> Any:
    if isinstance(structure, int):
        return fields[structure]
    if isinstance(structure, list):
        return [_built(field, fields) for field in structure]
    if isinstance(structure, Record):
        return structure.make(_built(structure.fields, fields))
    return {name: _built(field, fields) for name, field in structure.items()}


def builder_of(structure: Structure) -> Callable[[Sequence[Any]], Any]:
    """A function that nests fields into a batch, with fast paths for a flat list or dict."""
    if isinstance(structure, list) and structure == list(range(len(structure))):
        return list
    if isinstance(structure, dict) and list(structure.values()) == list(range(len(structure))):
        return lambda fields: dict(zip(structure, fields, strict=True))
    return functools.partial(_built, structure)


def kind_of(field: Any) -> tuple[Any, ...]:
    """The type, dtype and shape, which all rows of a field must share to be collated alike."""
    cls = np.ndarray if isinstance(field, np.ndarray) else type(field)
    return cls, getattr(field, "dtype", None), tuple(getattr(field, "shape", ()))
