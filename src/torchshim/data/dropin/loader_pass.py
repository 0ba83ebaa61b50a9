"""One pass over a `DataLoader`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from torchshim.data.batch_iterator import BatchIterator
from torchshim.data.cursor import Progress
from torchshim.data.dropin.readers import Reader
from torchshim.data.dropin.resumer import Resumer


class LoaderPass(BatchIterator):
    def __init__(self, loader: Any) -> None:
        self._resumer: Resumer = loader._torchshim.resumer
        # A subclass may keep its pass in an attribute, and must still be freed at once.
        self._loader = weakref.ref(loader)
        super().__init__(Progress(), None, self._resumer.randomness)
        self._reader: Reader | Callable[[], Reader] | None = None
        self._begin(loader)

    def _begin(self, loader: Any) -> None:
        self._loads = self._resumer.loads
        self._reader = loader._begin_pass(self._progress)
        self._inspection = self._resumer.inspection
        self._use_transform(self._inspection.transform)

    def _finish(self) -> None:
        self._resumer.note_end(self._progress)
        super()._finish()

    def _fetch(self) -> None:
        progress, resumer = self._progress, self._resumer
        is_unread = not (progress.fetched or progress.finished)
        if is_unread and self._loads != resumer.loads and (loader := self._loader()) is not None:
            self._begin(loader)  # a state was loaded after this pass was opened
        if callable(self._reader):
            self._reader = self._reader()
        assert self._reader is not None
        variables = self._inspection.variables
        if resumer.later:
            variables.restore(resumer.later.pop())
        # Lightning reads a stream's first batch before any of its callbacks can ask for a history.
        is_first, is_stream = not progress.history, self._inspection.is_stream
        may_draw = not self._inspection.mode.is_stock or self._transform is not None
        is_watched = is_stream or (resumer.keeps_history and may_draw)
        if is_watched and (resumer.keeps_history or is_first):
            progress.failed = 0
            progress.history.append((progress.handed, resumer.capture(progress)))
        self._reader.read(progress, self._fetched)
        if is_first and self._inspection.mode.refusal is not None:
            variables.find_generators()
        if resumer.keeps_history and not may_draw:
            resumer.before_step = resumer.randomness.global_states()
        if not (resumer.later or is_watched or resumer.before_step):
            # Later reads need none of the steps above, so skip this method, whose cost shows in
            # small batches.
            read = self._reader.read if self._transform else self._reader.read_and_plan
            vars(self)["_fetch"] = functools.partial(read, progress, self._fetched)

    def __len__(self) -> int:
        return len(self._inspection.index_sampler)

    # These two are private in torch's iterators, but programs use them.
    @property
    def _num_yielded(self) -> int:
        return self._progress.handed

    def _shutdown_workers(self) -> None:
        if isinstance(self._reader, Reader):
            self._reader.iterator._shutdown_workers()

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(vars(self).get("_reader"), "iterator", None), name)

    def __reduce__(self) -> NoReturn:
        # Torch's iterators raise NotImplementedError here too.
        raise NotImplementedError(
            "a pass cannot be copied or pickled: save the loader's state_dict()"
        )

    def __del__(self) -> None:
        self._progress.iterating = False
        if self._reader is not None and not callable(self._reader):
            self._reader.close()
