"""One recording in a file of format 2 or 3: its first line, its rows of numbers and its notes."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from torchshim.ddp.reading.checks import (
    Damage,
    checked_context,
    checked_field,
    checked_frames,
    checked_snapshot,
)
from torchshim.ddp.reading.history import History, Note, Samples, Unsynced
from torchshim.ddp.reading.process_reader import ProcessReader
from torchshim.ddp.reading.rows import Rows, Table
from torchshim.ddp.recording.record_format import (
    SAMPLE_KEYS,
    STEP_COUNTS,
    STEP_DETAILS,
    STEP_TIMES,
    unpacked_sample,
)
from torchshim.ddp.snapshot import Snapshot, set_context

NO_MODEL = "no model yet"

_MAX_COUNT = 2**31 - 1
_MAX_SITE = 2**15 - 1
_MAPS = ("strs_map", "ints_map")
# A script that goes on for longer after a signal has not ended because of it.
_STEPS_AFTER_PREEMPTION = 10


def _note(record: dict[str, Any], line: int, origin_ms: int) -> Note:
    return Note(
        (checked_field(record, "at_ms", int, line) or 0) - origin_ms,
        checked_field(record, "begun", int, line) or 0,
        checked_field(record, "done", int, line) or 0,
        checked_field(record, "phase", str, line),
        checked_field(record, "still_s", float, line) or 0,
        checked_frames(record, line),
        checked_field(record, "cpu_wait_ms", int, line) or 0,
        checked_field(record, "optimizer_steps", int, line) or 0,
        bool(record.get("busy")),
        checked_field(record, "work", str, line),
        checked_field(record, "quiet_s", float, line) or 0,
    )


class Recording:
    """In format 3, a process has its own recording, which is the `owner` of its models' ones.

    The process's recording gives snapshots only if the process never had a model.
    """

    def __init__(
        self, header: dict[str, Any], line: int, path: Path, owner: Recording | None
    ) -> None:
        width = len(STEP_COUNTS + STEP_TIMES + STEP_DETAILS * (header["version"] >= 3))
        self.rows = {"step": Rows(width), "sample": Rows(1 + len(SAMPLE_KEYS)), "lines": Rows()}
        context = checked_context(header, line)
        self._history = history = History(
            context.started_ns,
            checked_field(header, "group", int, line) or 0,
            checked_field(header, "device", str, line) or "cpu",
            bool(checked_field(header, "python_reducer", bool, line)),
            global_rank=checked_field(header, "global_rank", int, line),
        )
        self._process: ProcessReader = (
            owner._process if owner else ProcessReader(header, line, path)
        )
        self._is_replaced = False
        if owner is not None:
            owner._is_replaced = True
            history.kind = next(filter(header.get, ("plain", "replicate")), "ddp")
        elif self._process.process is not None:
            history.kind, context = "setup", context._replace(model=NO_MODEL)
        self._origin_ms = checked_field(header, "at_ms", int, line) or 0
        self._context = context._replace(history=history)
        self._first = {name: checked_field(header, name, dict, line) or {} for name in _MAPS}
        self._variants: dict[int, dict[str, Any]] = {}
        self._whole: list[tuple[int, Snapshot, str | None]]
        self._whole = [(line, checked_snapshot(self._first, line), None)]
        self._signal: tuple[str, int] | None = None

    def _maps(self, changes: dict[str, Any], line: int) -> dict[str, Any]:
        return {
            name: self._first[name] | (checked_field(changes, name, dict, line) or {})
            for name in _MAPS
        }

    def add(self, record: dict[str, Any], line: int) -> None:
        history = self._history
        if kind := next(filter(record.__contains__, self.rows), None):
            numbers = checked_field(record, kind, list, line) or []
            self.rows[kind].texts.append(",".join(map(repr, numbers)))
            self.rows[kind].lines.append(line)
        elif "variant" in record:
            self._variants[checked_field(record, "variant", int, line)] = self._maps(record, line)
        elif "unsynced" in record:
            cause = checked_field(record, "unsynced", str, line)
            step = checked_field(record, "at_step", int, line) or 0
            history.unsynced = (
                Unsynced(cause, step, checked_frames(record, line)) if cause else None
            )
        elif "at_ms" in record or "ints_map" in record:
            self._add_note(record, line)
        elif not self._process.take(record, line):
            raise Damage(line, "this is not a line that a recorder writes")

    def _add_note(self, record: dict[str, Any], line: int) -> None:
        history, exception = self._history, checked_field(record, "exception", str, line)
        if record.get("end"):
            history.end, history.exception = _note(record, line, self._origin_ms), exception
            history.is_status_unseen = bool(record.get("status_unseen"))
            history.is_own_error = bool(record.get("own_error"))
            self._is_replaced |= bool(record.get("continued"))
            if signal := checked_field(record, "signal", str, line):
                self._signal = signal, checked_field(record, "signal_ms", int, line) or 0
        elif "at_ms" in record:
            history.notes.append(_note(record, line, self._origin_ms))
        if "ints_map" in record:
            self._whole.append((line, checked_snapshot(self._maps(record, line), line), exception))

    def _read_steps(self) -> Table:
        """Stores the steps in the history, and returns the end time of each."""
        rows, history = self.rows["step"], self._history
        table = rows.table()
        counts = table[:, [i for i, name in enumerate(STEP_COUNTS) if name != "end_ms"]]
        times, details = np.hsplit(table[:, len(STEP_COUNTS) :], [len(STEP_TIMES)])
        rows.require(
            (table[:, len(STEP_COUNTS) :] >= 0).all(axis=1)
            & ((counts >= 0) & (counts <= _MAX_COUNT)).all(axis=1),
            "this step has a time or a count that is out of range",
        )
        rows.require(np.diff(counts[:, 0], prepend=-1) > 0, "this step is out of order")
        history.counts, history.times_ms = counts.astype(np.int32), (times / 1e3).astype(np.float32)
        columns = zip(STEP_DETAILS, details.T, strict=False)
        history.details = {name: c.astype(np.float32) for name, c in columns if c.any()}
        ends: Table = table[:, STEP_COUNTS.index("end_ms")]
        if len(table):
            history.first_step_ms, history.last_step_ms = (
                end - self._origin_ms for end in ends[[0, -1]].tolist()
            )
        return ends

    def _read_stack_samples(self, step_ends: Table) -> None:
        """A row is a time, and then the site and the milliseconds of each sample since."""
        rows = self.rows["lines"]
        if not rows.texts:
            return
        numbers, lengths = rows.joined()
        rows.require((lengths % 2 == 1) & (lengths > 1), "this row must hold a time and pairs")
        firsts = np.cumsum(lengths) - lengths
        sites, ms = np.delete(numbers, firsts).reshape(-1, 2).T
        counts = lengths // 2
        starts = np.cumsum(counts) - counts
        is_right = (sites >= 0) & (sites <= _MAX_SITE) & (ms >= 0) & (ms <= _MAX_COUNT)
        rows.require(
            np.logical_and.reduceat(is_right, starts), "this row has a number out of range"
        )
        elapsed = np.cumsum(ms)
        times = elapsed + np.repeat(numbers[firsts] - (elapsed - ms)[starts], counts)
        places = np.searchsorted(step_ends, times)
        is_known = (places < len(step_ends)) & (sites > 0)
        self._history.samples = Samples(
            self._history.counts[places[is_known], 0],
            sites[is_known].astype(np.int16),
            ms[is_known].astype(np.float32),
        )

    def _samples_of_maps(self, thinned: bool) -> Iterator[tuple[int, Snapshot, None]]:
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
            yield line, checked_snapshot({**maps, "ints_map": ints}, line), None

    def snapshots(self, thinned: bool) -> list[Snapshot]:
        """If `thinned`, without the samples that would add nothing to a diagnosis."""
        if self._is_replaced:
            return []
        history, step_ends = self._history, self._read_steps()
        self._read_stack_samples(step_ends)
        if self._signal and (step_ends > self._signal[1]).sum() <= _STEPS_AFTER_PREEMPTION:
            history.preempted_by = self._signal[0]
        self._process.complete(history)
        context = self._context._replace(run=self._process.run or self._context.run)
        found = sorted([*self._whole, *self._samples_of_maps(thinned)], key=lambda entry: entry[0])
        for _, snapshot, exception in found:
            set_context(snapshot, context._replace(exception=exception) if exception else context)
        iterations = [snapshot.iteration or 0 for _, snapshot, _ in found]
        history.iterations = min(iterations), max(iterations)
        return [snapshot for _, snapshot, _ in found]
