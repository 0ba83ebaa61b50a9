"""One pass over a loader."""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Callable
from typing import Any

from torchshim.errors import ClosedError, TorchError

Fetch = Callable[[int, bool], tuple[int, list[Any]] | None]


class LoaderTimeout(TorchError, TimeoutError):
    pass


class Progress:
    """How far a pass has come. It outlives the iterator, without holding its loader."""

    def __init__(self, epoch: int, start: int, batches: int, epoch_changes: int) -> None:
        self.epoch = epoch
        self.start = start
        self.batches = batches
        self.epoch_changes = epoch_changes
        self.fetched = 0
        self.ready: collections.deque[Any] = collections.deque()
        self.finished = False  # the last batch was handed over
        self.exhausted = False  # and the loop has ended
        self.cut_short = False
        self.iterating = True

    @property
    def handed(self) -> int:
        """Batches that the user has had, as opposed to those that wait in `ready`."""
        return self.fetched - len(self.ready)

    def end(self) -> None:
        self.cut_short = True
        self.fetched = self.handed
        self.ready.clear()


class Pass:
    """The iterator of a loader. After an error it goes on with the next batch, and after Ctrl-C
    with the same one.
    """

    def __init__(
        self,
        progress: Progress,
        fetch: Fetch,
        finish: Callable[[Progress], None],
        timeout: float | None,
    ) -> None:
        self._progress = progress
        self._ready = progress.ready
        self._fetch = fetch
        self._finish = finish
        self._timeout = timeout
        self._lock = threading.RLock()
        self._interrupted = False

    def __iter__(self) -> Pass:
        return self

    def __length_hint__(self) -> int:
        return self._progress.batches - self._progress.handed

    def __next__(self) -> Any:
        ready = self._ready
        while True:
            try:
                batch = ready.popleft()
                break
            except IndexError:
                pass
            self._refill()
        if not ready and self._progress.fetched == self._progress.batches:
            self._finish(self._progress)
        return batch

    def _refill(self) -> None:
        started = time.monotonic()
        # Each attempt waits only briefly, so that Ctrl-C and other threads get their turn.
        while not self._try_to_refill():
            if self._timeout is not None and time.monotonic() - started >= self._timeout:
                raise LoaderTimeout(f"timeout: no batch came within {self._timeout:g} s")

    def _try_to_refill(self) -> bool:
        progress = self._progress
        with self._lock:
            if progress.ready:
                return True
            if not progress.exhausted and progress.fetched < progress.batches:
                if progress.cut_short:
                    raise ClosedError(
                        "a newer pass, a loaded state, join() or close() ended this pass"
                    )
                retry, self._interrupted = self._interrupted, False
                try:
                    fetched = self._fetch(progress.fetched, retry)
                except KeyboardInterrupt:
                    self._interrupted = True
                    raise
                if fetched is None:
                    return False
                # No call lies between these two lines, so Ctrl-C cannot part them.
                progress.fetched, batches = fetched
                progress.ready += batches
                if batches:
                    return True
            progress.exhausted = True
            self._finish(progress)
            raise StopIteration

    def __del__(self) -> None:
        self._progress.end()
        self._progress.iterating = False

    def __repr__(self) -> str:
        progress = self._progress
        return (
            f"<Pass over epoch {progress.epoch}, {progress.handed} of {progress.batches} batches>"
        )
