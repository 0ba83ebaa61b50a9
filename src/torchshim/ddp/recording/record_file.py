"""Appending one recording to a rank's JSON Lines file, in a way that never stops training."""

from __future__ import annotations

import json
import operator
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchshim.ddp.recording.descriptor import Descriptor
from torchshim.ddp.recording.record_format import (
    AFTER_CUT,
    FORMAT_VERSION,
    SAMPLE_KEYS,
    STEP_COLUMNS,
    packed_sample,
)

Maps = tuple[dict[str, str], dict[str, int]]


def uptime_ms() -> int:
    return time.monotonic_ns() // 10**6


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def _changes(maps: Maps, first: Maps) -> dict[str, Any]:
    strs, ints = maps[0].items() - first[0].items(), maps[1].items() - first[1].items()
    return {"strs_map": dict(sorted(strs)), "ints_map": dict(sorted(ints))}


class RecordFile:
    """Writes are unbuffered, so a line is readable at once and survives a kill.

    The constructor raises OSError. Later failures close the file and go to `on_failure`.
    """

    def __init__(
        self, path: Path, maps: Maps, on_failure: Callable[[OSError], None], **description: object
    ) -> None:
        self._on_failure = on_failure
        # Several recordings may share the file, so each line names its own.
        self.id = 100_000 + int.from_bytes(os.urandom(4), "little") % 900_000
        self.started_ns = time.time_ns()
        self._first_maps = maps
        self._variants: dict[int, int] = {}  # by hash, as there may be a long one at each step
        self._variant = 0
        self._rest_of: Callable[[dict[str, int]], object] = len
        self._rest: object = None
        self._shape: object = None
        self._step_row = self._row_template("step", len(STEP_COLUMNS))
        self._sample_row = self._row_template("sample", 1 + len(SAMPLE_KEYS))
        header = {"version": FORMAT_VERSION, **description, "id": self.id}
        header |= {"started_ns": self.started_ns, "at_ms": uptime_ms()}
        header |= {"strs_map": maps[0], "ints_map": maps[1]}
        number = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        self._descriptor: Descriptor | None = Descriptor(number, on_failure)
        if (size := os.fstat(number).st_size) and os.pread(number, 1, size - 1) != b"\n":
            header[AFTER_CUT] = True
        self._write(b"\n" * (AFTER_CUT in header) + _line(header))

    @property
    def is_deleted(self) -> bool:
        """Writing to a deleted file succeeds, and nobody would ever read it."""
        return (file := self._descriptor) is not None and not os.fstat(file.number).st_nlink

    def _row_template(self, name: str, width: int) -> bytes:
        return f'{{"id":{self.id},"{name}":[{",".join(["%d"] * width)}]}}\n'.encode()

    def write(self, steps: list[tuple[int, ...]], sample: Maps | None) -> None:
        data = b""
        for step in steps:
            data += self._step_row % step
        if sample is not None:
            strs, ints = sample
            if self._rest_of(ints) != self._rest or (strs, len(ints)) != self._shape:
                data += self._switch_variant(sample)
            if self._variant:
                data += self._sample_row % (self._variant, *packed_sample(ints, self.started_ns))
        self._write(data)

    def _switch_variant(self, maps: Maps) -> bytes:
        """The keys that are not in a sample's row seldom change, so each state is written once."""
        strs, ints = maps
        changes = _changes(maps, self._first_maps)
        if not ints.keys() >= set(SAMPLE_KEYS):  # DDP takes no timings of this model
            self._variant, self._shape = 0, None
            return _line({"id": self.id, **changes})
        self._rest_of = operator.itemgetter(*(key for key in ints if key not in SAMPLE_KEYS))
        self._rest, self._shape = self._rest_of(ints), (strs, len(ints))
        changes["ints_map"] = {k: v for k, v in changes["ints_map"].items() if k not in SAMPLE_KEYS}
        key = hash(json.dumps(changes))
        is_new = key not in self._variants
        self._variant = self._variants.setdefault(key, len(self._variants) + 1)
        return _line({"id": self.id, "variant": self._variant, **changes}) if is_new else b""

    def add(self, fields: dict[str, Any]) -> None:
        """Any thread may call this."""
        self._write(_line({"id": self.id, **fields}))

    def note(self, fields: dict[str, Any], maps: Maps | None = None) -> None:
        changes = _changes(maps, self._first_maps) if maps else {}
        self.add({"at_ms": uptime_ms(), **fields, **changes})

    def _write(self, data: bytes) -> None:
        file = self._descriptor
        try:
            while data and file is not None:
                data = data[os.write(file.number, data) :]
        except OSError as error:
            self._on_failure(error)
            self.close()

    def close(self) -> None:
        self._descriptor = None
