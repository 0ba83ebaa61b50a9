"""One recording in a file of format 2: its first line, its rows of numbers and its notes."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from torchshim.ddp.reading.checks import Damage, checked_context, checked_field, checked_snapshot
from torchshim.ddp.reading.history import History, Note
from torchshim.ddp.reading.stack_dumps import read_stack_dump
from torchshim.ddp.recording import process
from torchshim.ddp.recording.record_format import (
    HEARTBEAT_SECONDS,
    SAMPLE_KEYS,
    STEP_COLUMNS,
    STEP_COUNTS,
    unpacked_sample,
)
from torchshim.ddp.recording.stacks import Frame
from torchshim.ddp.snapshot import Snapshot, set_context

Table = np.ndarray[Any, Any]

_MAX_COUNT = 2**31 - 1
_MAPS = ("strs_map", "ints_map")


class Rows:
    """Lists of numbers, kept as text until they can be parsed all at once."""

    def __init__(self, width: int) -> None:
        self.texts: list[str] = []
        self.lines: list[int] = []
        self._width = width

    def _parsed(self, texts: list[str]) -> Table | None:
        if not all(texts):  # NumPy would skip it
            return None
        try:
            table = np.loadtxt(texts, np.int64, delimiter=",", comments=None, ndmin=2)
        except ValueError:
            return None
        return table if table.shape == (len(texts), self._width) else None

    def table(self) -> Table:
        if not self.texts:
            return np.zeros((0, self._width), np.int64)
        if (table := self._parsed(self.texts)) is None:
            rows = zip(self.lines, self.texts, strict=True)
            line = next(line for line, text in rows if self._parsed([text]) is None)
            raise Damage(line, f"this row must hold {self._width} whole numbers")
        return table

    def require(self, is_right: Any, problem: str) -> None:
        if not is_right.all():
            raise Damage(self.lines[int(is_right.argmin())], problem)


def _note(record: dict[str, Any], line: int, origin_ms: int) -> Note:
    frames = checked_field(record, "where", list, line) or []
    if not all(isinstance(f, list) and list(map(type, f)) == [str, int, str] for f in frames):
        raise Damage(line, "where must be a list of [file, line, function]")
    return Note(
        (checked_field(record, "at_ms", int, line) or 0) - origin_ms,
        checked_field(record, "begun", int, line) or 0,
        checked_field(record, "done", int, line) or 0,
        checked_field(record, "phase", str, line),
        checked_field(record, "still_s", float, line) or 0,
        [Frame(*frame) for frame in frames],
        checked_field(record, "cpu_wait_ms", int, line) or 0,
        checked_field(record, "optimizer_steps", int, line) or 0,
        bool(record.get("busy")),
    )


class Recording:
    def __init__(self, header: dict[str, Any], line: int, folder: Path) -> None:
        self.rows = {"step": Rows(len(STEP_COLUMNS)), "sample": Rows(1 + len(SAMPLE_KEYS))}
        context = checked_context(header, line)
        self._history = History(
            context.started_ns,
            checked_field(header, "group", int, line) or 0,
            checked_field(header, "device", str, line) or "cpu",
            bool(checked_field(header, "python_reducer", bool, line)),
            checked_field(header, "hang_after_s", float, line),
            checked_field(header, "global_rank", int, line),
        )
        self._origin_ms = checked_field(header, "at_ms", int, line) or 0
        # Asked before the rest is read, so that a process that ends now is not taken for killed.
        self._is_running = process.is_running(checked_field(header, "process", str, line))
        self._stacks = folder / Path(checked_field(header, "stacks", str, line) or "").name
        self._context = context._replace(history=self._history)
        self._first = {name: checked_field(header, name, dict, line) or {} for name in _MAPS}
        self._variants: dict[int, dict[str, Any]] = {}
        self._whole = [(line, self._snapshot(self._first, line))]

    def _snapshot(self, maps: dict[str, Any], line: int, exception: str | None = None) -> Snapshot:
        snapshot = checked_snapshot(maps, line)
        context = self._context
        set_context(snapshot, context._replace(exception=exception) if exception else context)
        return snapshot

    def _maps(self, changes: dict[str, Any], line: int) -> dict[str, Any]:
        return {
            name: self._first[name] | (checked_field(changes, name, dict, line) or {})
            for name in _MAPS
        }

    def add(self, record: dict[str, Any], line: int) -> None:
        if kind := next(filter(record.__contains__, self.rows), None):
            numbers = checked_field(record, kind, list, line) or []
            self.rows[kind].texts.append(",".join(map(repr, numbers)))
            self.rows[kind].lines.append(line)
        elif "variant" in record:
            self._variants[checked_field(record, "variant", int, line)] = self._maps(record, line)
        elif "at_ms" not in record and "ints_map" not in record:
            raise Damage(line, "this is not a line that a recorder writes")
        else:
            exception = checked_field(record, "exception", str, line)
            if record.get("end"):
                self._history.is_status_unseen = bool(record.get("status_unseen"))
                self._history.end, self._history.exception = (
                    _note(record, line, self._origin_ms),
                    exception,
                )
            elif "at_ms" in record:
                self._history.notes.append(_note(record, line, self._origin_ms))
            if "ints_map" in record:
                self._whole.append(
                    (line, self._snapshot(self._maps(record, line), line, exception))
                )

    def _read_steps(self) -> None:
        rows, history = self.rows["step"], self._history
        table = rows.table()
        counts = table[:, [i for i, name in enumerate(STEP_COUNTS) if name != "end_ms"]]
        times = table[:, len(STEP_COUNTS) :]
        rows.require(
            (times >= 0).all(axis=1) & ((counts >= 0) & (counts <= _MAX_COUNT)).all(axis=1),
            "this step has a time or a count that is out of range",
        )
        rows.require(np.diff(counts[:, 0], prepend=-1) > 0, "this step is out of order")
        history.counts, history.times_ms = counts.astype(np.int32), (times / 1e3).astype(np.float32)
        if len(table):
            ends = table[[0, -1], STEP_COUNTS.index("end_ms")]
            history.first_step_ms, history.last_step_ms = (
                end - self._origin_ms for end in ends.tolist()
            )

    def _samples(self, thinned: bool) -> Iterator[tuple[int, Snapshot]]:
        rows = self.rows["sample"]
        table = rows.table()
        rows.require(np.isin(table[:, 0], list(self._variants)), "this sample's variant is missing")
        chosen: Any = range(len(table))
        if thinned and len(table) and len(self._history.counts) > 1:
            kinds = table[:, 0] * 1j + table[:, 1 + SAMPLE_KEYS.index("unused_parameter_size")]
            chosen = sorted({*np.unique(kinds, return_index=True)[1], len(table) - 1})
        for index in chosen:
            variant, *values = table[index].tolist()
            maps, line = self._variants[variant], rows.lines[index]
            ints = maps["ints_map"] | unpacked_sample(values, self._history.started_ns)
            yield line, self._snapshot({**maps, "ints_map": ints}, line)

    def snapshots(self, thinned: bool) -> list[Snapshot]:
        """If `thinned`, without the samples that would add nothing to a diagnosis."""
        history = self._history
        self._read_steps()
        if history.end is None:
            read_stack_dump(self._stacks, history)
            silence = time.time() - history.started_ns / 1e9 - history.last_ms / 1e3
            is_recent = silence < 3 * HEARTBEAT_SECONDS and not history.was_signalled
            history.is_running = is_recent if self._is_running is None else self._is_running
        in_order = sorted([*self._whole, *self._samples(thinned)], key=lambda entry: entry[0])
        iterations = [snapshot.iteration or 0 for _, snapshot in in_order]
        history.iterations = min(iterations), max(iterations)
        return [snapshot for _, snapshot in in_order]
