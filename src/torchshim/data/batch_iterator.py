"""The iterator of either loader."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchshim._common.argument_checks import wrong_type
from torchshim.data.cursor import Progress

if TYPE_CHECKING:
    from torchshim.data.randomness import Randomness

Transform = Callable[[Any], Any]


def checked_transform(transform: Transform | None) -> Transform | None:
    if transform is not None and not callable(transform):
        raise wrong_type("transform", "callable", transform)
    return transform


def transformed(batch: Any, transform: Transform) -> Any:
    try:
        return transform(batch)
    except StopIteration as error:
        # An escaping StopIteration would silently end the user's loop.
        raise RuntimeError("the transform raised StopIteration") from error


class BatchIterator:
    """One loop over a loader. After an error it skips that batch; after Ctrl-C it retries it.

    Threads may share it. Each batch is transformed only as it goes out, so that a random transform
    resumes exactly.
    """

    def __init__(
        self, progress: Progress, transform: Transform | None, randomness: Randomness
    ) -> None:
        self._progress, self._randomness = progress, randomness
        self._ready, self._planned = progress.ready, progress.planned
        self._lock = progress.lock
        self._use_transform(transform)

    def _use_transform(self, transform: Transform | None) -> None:
        self._transform = transform
        self._fetched = self._ready if transform is None else self._progress.untransformed

    def _fetch(self) -> None:
        """Adds the next batches to `_fetched` and counts them, or raises StopIteration.

        It may return without a batch, so that Ctrl-C is handled and other threads can run.
        """
        raise NotImplementedError

    def __iter__(self) -> BatchIterator:
        return self

    def __next__(self) -> Any:
        ready = self._ready
        while True:
            if not ready:
                if self._planned:
                    try:
                        return self._planned.gathered
                    except IndexError:
                        pass
                with self._lock:
                    try:
                        if not (ready or self._fetched):
                            self._fetch()
                    except StopIteration:
                        self._finish()
                        raise
                    if self._transform is not None and self._fetched and not ready:
                        self._transform_next(self._transform)
            try:
                return ready.popped
            except IndexError:
                pass  # no batch has come yet, or another thread was quicker

    def _finish(self) -> None:
        progress = self._progress
        if not (progress.finished or progress.cut_short):
            self._randomness.note_pause()
        progress.failed, progress.finished = 0, True

    def _transform_next(self, transform: Transform) -> None:
        progress, waiting = self._progress, self._fetched
        progress.failed = 0
        try:
            batch = transformed(waiting[-1], transform)
        except Exception:
            waiting[-1:], progress.failed = (), 1
            raise
        waiting[-1:], progress.ready[:] = (), (batch,)

    def __del__(self) -> None:
        self._progress.cut()
        self._progress.iterating = False
