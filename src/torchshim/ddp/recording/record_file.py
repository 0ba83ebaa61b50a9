"""Appending one recording to a rank's JSON Lines file, in a way that never stops training."""

from __future__ import annotations

import errno
import json
import operator
import os
import sys
import threading
import time
import warnings
from pathlib import Path
from typing import Any

from torchshim.ddp.recording.record_format import (
    AFTER_CUT,
    FORMAT_VERSION,
    SAMPLE_KEYS,
    STEP_COLUMNS,
    packed_sample,
)

Maps = tuple[dict[str, str], dict[str, int]]

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_REMEMBERED_VARIANTS = 64
_sampled_values = operator.itemgetter(*SAMPLE_KEYS)
_BLANKS = dict.fromkeys(SAMPLE_KEYS, 0)


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def _changes(maps: Maps, first: Maps) -> dict[str, Any]:
    strs, ints = maps[0].items() - first[0].items(), maps[1].items() - first[1].items()
    return {"strs_map": dict(sorted(strs)), "ints_map": dict(sorted(ints))}


class RecordFile:
    """Rows are held until `flush`, whose single write is readable at once and survives a kill."""

    def __init__(self, path: Path, maps: Maps, **description: object) -> None:
        self.path = path
        # Several recordings may share the file, so each line names its own.
        self.id = 100_000 + int.from_bytes(os.urandom(4), "little") % 900_000
        self.started_ns = time.time_ns()
        self._first_maps = maps
        self._variants: list[tuple[Maps, int]] = []
        self._variant_count = 0
        self._step_row = self._row_template("step", len(STEP_COLUMNS))
        self._sample_row = self._row_template("sample", 1 + len(SAMPLE_KEYS))
        self._held: list[bytes] = []
        self._lock = threading.RLock()
        self._descriptor: int | None = None
        header = {"version": FORMAT_VERSION, **description, "id": self.id}
        header |= {"started_ns": self.started_ns, "strs_map": maps[0], "ints_map": maps[1]}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
            size = os.fstat(self._descriptor).st_size
            if size and os.pread(self._descriptor, 1, size - 1) != b"\n":
                self._held.append(b"\n")
                header[AFTER_CUT] = True
        except OSError as error:
            if error.errno not in _DISK_FULL:
                raise  # a wrong folder is better found now than after the job
            self._give_up(error)
        self._held.append(_line(header))
        self.flush()

    def _row_template(self, name: str, width: int) -> bytes:
        return f'{{"id":{self.id},"{name}":[{",".join(["%d"] * width)}]}}\n'.encode()

    def hold_step(self, row: tuple[int, ...]) -> None:
        self._held.append(self._step_row % row)

    def hold_sample(self, maps: Maps) -> None:
        strs, ints = maps
        try:
            values = _sampled_values(ints)
        except KeyError:  # DDP takes no timings of this model
            self._held.append(_line({"id": self.id, **_changes(maps, self._first_maps)}))
            return
        variant = self._variant_of((strs, ints | _BLANKS))
        self._held.append(self._sample_row % (variant, *packed_sample(values, self.started_ns)))

    def _variant_of(self, rest: Maps) -> int:
        """The keys outside a row seldom change, so each state of them is written once."""
        for known, number in self._variants:
            if known == rest:
                return number
        self._variant_count += 1
        self._variants = [(rest, self._variant_count), *self._variants[:_REMEMBERED_VARIANTS]]
        first_strs, first_ints = self._first_maps
        changes = _changes(rest, (first_strs, first_ints | _BLANKS))
        self._held.append(_line({"id": self.id, "variant": self._variant_count, **changes}))
        return self._variant_count

    def note(self, fields: dict[str, Any], maps: Maps | None = None) -> None:
        """Writes one line now, from any thread, and leaves the held rows for later."""
        changes = _changes(maps, self._first_maps) if maps else {}
        elapsed_ms = (time.time_ns() - self.started_ns) // 10**6
        self._write(_line({"id": self.id, "at_ms": elapsed_ms, **fields, **changes}))

    def flush(self) -> None:
        if self._held:
            held, self._held = self._held, []
            self._write(b"".join(held))

    def _write(self, data: bytes) -> None:
        with self._lock:
            try:
                while data and self._descriptor is not None:
                    data = data[os.write(self._descriptor, data) :]
            except OSError as error:
                self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self.close(quietly=True)
        message = f"torchshim stopped recording to {self.path} ({error.strerror}); training goes on"
        try:
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        except RuntimeWarning:
            print(message, file=sys.stderr)

    def close(self, quietly: bool = False) -> None:
        with self._lock:
            descriptor, self._descriptor = self._descriptor, None
        try:
            if descriptor is not None:
                os.close(descriptor)
        except OSError as error:  # a network file system reports a full disk this late
            if not quietly:
                self._give_up(error)
