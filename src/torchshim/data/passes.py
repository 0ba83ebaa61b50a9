"""One pass over a loader."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Protocol

from torchshim.data.transforms import Transform, transformed
from torchshim.errors import ClosedError, TorchError

Fetch = Callable[[int, int, bool], tuple[int, list[Any]] | None]


class LoaderTimeout(TorchError, TimeoutError):
    pass


class _Batches(list[Any]):
    # Python looks for Ctrl-C after each call, but not after reading an attribute. So nothing can
    # come between taking a batch in this way and returning it.
    popped = property(list.pop)


class Plan(NamedTuple):
    epoch: int
    start: int  # a position in the epoch
    ranks: tuple[int, int]  # how many, and this one
    number: int  # of the native pass
    batches: int


class Progress:
    """How far a pass has come. It outlives the iterator, without holding its loader.

    Whatever must change together changes in one assignment, which Ctrl-C cannot part.
    """

    def __init__(self, plan: Plan, epoch_changes: int) -> None:
        self.plan = plan
        self.settled = False  # a batch was asked for, so the plan stands
        self.epoch_changes = epoch_changes
        self.fetched = 0
        self.ready = _Batches()  # in reverse order
        self.last = _Batches()  # the final batch, which goes out only once the pass is finished
        self.finished = False
        self.moved_epoch = False  # finishing it has moved the sampler on
        self.exhausted = False  # the user's loop has ended
        self.cut_short = False
        self.iterating = True

    @property
    def handed(self) -> int:
        """Batches that the user has had, as opposed to those that are waiting."""
        return self.fetched - len(self.ready) - len(self.last)

    def store(self, fetched: int, batches: list[Any]) -> None:
        batches.reverse()
        final = int(fetched == self.plan.batches)
        self.fetched, self.last[:], self.ready[:] = fetched, batches[:final], batches[final:]

    def end(self) -> None:
        self.fetched, self.last[:], self.ready[:], self.cut_short = self.handed, (), (), True


class Keeper(Protocol):
    """What moves the epoch on."""

    def finish(self, progress: Progress) -> None: ...
    def reopen(self, progress: Progress) -> None: ...


class Pass:
    """The iterator of a loader. After an error it goes on with the next batch, and after Ctrl-C
    with the same one.
    """

    def __init__(
        self,
        progress: Progress,
        fetch: Fetch,
        settle: Callable[[Progress], None],
        keeper: Keeper,
        timeout: float | None,
    ) -> None:
        self._progress = progress
        self._ready = progress.ready
        self._fetch = fetch
        self._settle = settle
        self._keeper = keeper
        self._timeout = timeout
        self._lock = threading.RLock()
        self._has_reported_failure = False

    def __iter__(self) -> Pass:
        return self

    def __length_hint__(self) -> int:
        return self._progress.plan.batches - self._progress.handed

    def __next__(self) -> Any:
        while True:
            try:
                return self._ready.popped
            except IndexError:
                pass
            if not self._refill():
                break
        progress = self._progress
        was_finished = progress.finished
        try:
            self._keeper.finish(progress)
            return progress.last.popped
        except IndexError:
            progress.exhausted = True
            raise StopIteration from None
        except BaseException:
            if not was_finished:
                self._keeper.reopen(progress)
            raise

    def _refill(self) -> bool:
        """Returns False if nothing is left but the last batch."""
        progress = self._progress
        if not progress.settled:
            self._settle(progress)
        started = time.monotonic()
        while not progress.ready:
            if progress.fetched == progress.plan.batches:
                return bool(progress.ready)  # another thread may just have fetched the rest
            # Each attempt waits only briefly, so that Ctrl-C and other threads get their turn.
            has_come = self._try_to_fetch()
            if (
                not has_come
                and self._timeout is not None
                and time.monotonic() - started >= self._timeout
            ):
                raise LoaderTimeout(f"timeout: no batch came within {self._timeout:g} s")
        return True

    def _try_to_fetch(self) -> bool:
        progress = self._progress
        with self._lock:
            if progress.ready or progress.fetched == progress.plan.batches:
                return True
            if progress.cut_short:
                raise ClosedError("a newer pass, a loaded state, join() or close() ended this pass")
            # A batch that failed is loaded again, unless the user has seen its error.
            retry, self._has_reported_failure = not self._has_reported_failure, False
            try:
                fetched = self._fetch(progress.plan.number, progress.fetched, retry)
            except BaseException as error:
                self._has_reported_failure = not isinstance(error, KeyboardInterrupt)
                raise
            if fetched is not None:
                progress.store(*fetched)
            return fetched is not None

    def __reduce__(self) -> NoReturn:
        # A copy would end this pass when it is dropped.
        raise TypeError("a pass cannot be copied or pickled: save the loader's state_dict()")

    def __del__(self) -> None:
        self._progress.end()
        self._progress.iterating = False

    def __repr__(self) -> str:
        plan, handed = self._progress.plan, self._progress.handed
        return f"<Pass over epoch {plan.epoch}, {handed} of {plan.batches} batches>"


class TransformedPass(Pass):
    """Transforms each batch only as it goes out, so that a random transform resumes exactly."""

    def __init__(self, transform: Transform, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._transform = transform

    def __next__(self) -> Any:
        batch = super().__next__()
        try:
            return transformed(batch, self._transform)
        except KeyboardInterrupt:
            progress = self._progress
            (progress.last if progress.finished else progress.ready).append(batch)
            self._keeper.reopen(progress)
            raise
