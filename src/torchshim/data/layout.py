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
    """A container of another class than list and dict, which `make` makes of one of those."""

    make: Callable[[Any], Any]
    fields: Structure


# A batch with the number of a field in the place of each tensor.
Structure = int | list["Structure"] | dict[Hashable, "Structure"] | Record
RowCheck = Callable[[Array], bool]


class Layout(NamedTuple):
    structure: Structure
    columns: list[Column]
    rows: int  # of the columns
    # The indices of the `Subset`s around the columns, the outermost first. They are the user's own
    # objects, to be read at each batch.
    picks: tuple[Any, ...] = ()
    # Whether the indices that were copied into the columns' routes still hold for these rows.
    checks: tuple[RowCheck, ...] = ()
    program: Program | None = None  # without one, the fields are the columns
    # The type, dtype and shape that each field has in a row, where the columns do not tell.
    kinds: tuple[Any, ...] | None = None
    # Layouts without fields. Each runs the steps of a program that may fail for some row.
    proofs: tuple[Layout, ...] = ()
    row_bytes: int = 0  # of a batch, where the columns do not tell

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
        """A layout that no later change to the dataset affects, and that fails for no row.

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
    """The two flat cases would otherwise take longer than gathering a small batch."""
    if isinstance(structure, list) and structure == list(range(len(structure))):
        return list
    if isinstance(structure, dict) and list(structure.values()) == list(range(len(structure))):
        return lambda fields: dict(zip(structure, fields, strict=True))
    return functools.partial(_built, structure)


def kind_of(field: Any) -> tuple[Any, ...]:
    """What the rows of a field must agree in for torch to collate them alike in every batch."""
    cls = np.ndarray if isinstance(field, np.ndarray) else type(field)
    return cls, getattr(field, "dtype", None), tuple(getattr(field, "shape", ()))
