"""Skips copies of dumps and logs. They have no run id, so a copy would look like a restart."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torchshim.ddp.snapshot import Snapshot


@dataclass
class _Sequence:
    """One rank's records in one file."""

    digest: int = 0  # a hash of all its records so far
    undecided: list[Snapshot] = field(default_factory=list)
    is_copy: bool = False


class Copies:
    """Leaves out a rank's records for as long as they repeat those of an earlier file."""

    def __init__(self) -> None:
        self._digests: set[int] = set()

    def left_out_of(self, file: Iterable[Snapshot]) -> Iterator[Snapshot]:
        sequences: dict[int | None, _Sequence] = collections.defaultdict(_Sequence)
        for record in file:
            if record.run is None:
                yield from self._news(sequences[record.rank], record)
            else:
                yield record
        for sequence in sequences.values():
            yield from sequence.undecided

    def _news(self, sequence: _Sequence, record: Snapshot) -> Iterator[Snapshot]:
        sequence.digest = hash((sequence.digest, frozenset(record.to_dict().items())))
        if sequence.digest not in self._digests:
            self._digests.add(sequence.digest)
            yield from (*sequence.undecided, record)
            sequence.undecided.clear()
        # A real restart repeats the settings, and a run's next dump may repeat its timings, so one
        # repeated record does not prove a copy.
        elif sequence.is_copy or (sequence.undecided and record.avg_forward_time):
            sequence.is_copy = True
            sequence.undecided.clear()
        else:
            sequence.undecided.append(record)
