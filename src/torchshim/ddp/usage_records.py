"""Collects the records that c10's DDP usage logger emits."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torchshim._native import _ffi
from torchshim._native.handle import Handle
from torchshim._native.library import lib, take
from torchshim.ddp.logging_data import DDPLoggingData


class _Queue(Handle, struct="ts_usage", kind="UsageQueue"):
    _ptr: _ffi.ts_usage

    def __init__(self) -> None:
        self._own(lib.ts_usage_new())


class UsageRecords(Sequence[DDPLoggingData]):
    """The newest 1,024 records so far. It stops growing when its block ends."""

    def __init__(self) -> None:
        self._queue = _Queue()
        self._final: tuple[list[DDPLoggingData], int] | None = None

    def _contents(self) -> tuple[list[DDPLoggingData], int]:
        return self._final or take(lib.ts_usage_contents(self._queue._ptr))

    def _stop(self) -> None:
        self._final = self._contents()
        self._queue.close()

    @property
    def dropped(self) -> int:
        """How many older records were discarded to make room for newer ones."""
        return self._contents()[1]

    def __len__(self) -> int:
        return len(self._contents()[0])

    def __getitem__(self, index: Any) -> Any:
        return self._contents()[0][index]

    def __iter__(self) -> Iterator[DDPLoggingData]:
        return iter(self._contents()[0])

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, Sequence) else NotImplemented

    def __repr__(self) -> str:
        return f"<UsageRecords: {len(self)} kept, {self.dropped} dropped>"


@contextlib.contextmanager
def usage_records() -> Iterator[UsageRecords]:
    """Collects c10's DDP usage log: construction, a few early iterations and reducer errors.

    c10 has room for one hook, so the first use displaces any other for good.
    """
    records = UsageRecords()
    try:
        yield records
    finally:
        records._stop()
