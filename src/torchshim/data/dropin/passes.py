"""One pass over a `DataLoader`. Each kind starts at `order.handed`, and keeps that up to date."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from torchshim.data.dropin.gathering import Ahead, Gathering
from torchshim.data.dropin.order import Order
from torchshim.data.dropin.torch_iterators import open_iterator, open_without_workers
from torchshim.data.transforms import Transform, transformed


class LoaderPass:
    def __init__(self, order: Order) -> None:
        self._order = order

    def __iter__(self) -> LoaderPass:
        return self

    def __next__(self) -> Any:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self._order)

    # These two are private in torch's iterators, but programs use them.
    @property
    def _num_yielded(self) -> int:
        return self._order.handed

    def _shutdown_workers(self) -> None:
        """Without workers, there is nothing to do."""

    def __reduce__(self) -> NoReturn:
        # The class of error is torch's.
        raise NotImplementedError(
            "a pass cannot be copied or pickled: save the loader's state_dict()"
        )

    def __del__(self) -> None:
        self._order.iterating = False


Open = Callable[[], LoaderPass]


class NativePass(LoaderPass):
    def __init__(self, loader: Any, order: Order, gathering: Gathering) -> None:
        super().__init__(order)
        self._fetch, pin_memory = open_without_workers(loader, order)
        self._ahead = Ahead(gathering, pin_memory)
        self._done = order.handed  # batches that were given or failed
        # Torch draws this many batches ahead for its workers, which moves the generators on.
        self._lead = loader.num_workers * (loader.prefetch_factor or 0)
        order.draw_until(self._done + self._lead)

    def __next__(self) -> Any:
        if (batch := self._ahead.take()) is None:
            batch = self._gather()
        self._order.handed = self._done = self._done + 1
        return batch

    def _gather(self) -> Any:
        order = self._order
        order.draw_until(self._done + self._lead + 1)
        reach = order.drawn - self._done - (0 if order.exhausted else self._lead)
        run = order.run_from(self._done)[:reach]
        if not len(run):
            order.finished = True
            raise StopIteration
        try:
            if (batch := self._ahead.start(run)) is None:
                # For indices that are negative or wrong, torch's own result or error.
                return self._fetch(run[0].tolist() if isinstance(run, np.ndarray) else run[0])
        except Exception:
            self._done += 1  # as in torch, the next call goes on with the next batch
            raise
        return batch


class TorchPass(LoaderPass):
    def __init__(self, loader: Any, order: Order) -> None:
        super().__init__(order)
        self._skipped = order.handed
        self._iterator, self._fetch, self._counter = open_iterator(loader, order)

    def __next__(self) -> Any:
        order = self._order
        try:
            batch = self._fetch()
        except StopIteration:
            order.finished = True
            raise
        if self._counter is None:
            order.handed = order.taken
        else:
            order.handed = self._skipped + getattr(self._iterator, self._counter)
        return batch

    def _shutdown_workers(self) -> None:
        self._iterator._shutdown_workers()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)


class WrappedPass(LoaderPass):
    """Transforms batches. Given a function for its pass, it calls that for the first batch."""

    def __init__(self, order: Order, inner: LoaderPass | Open, transform: Transform | None) -> None:
        super().__init__(order)
        self._inner, self._transform = inner, transform

    def __next__(self) -> Any:
        if not isinstance(self._inner, LoaderPass):
            self._inner = self._inner()
        if self._transform is None:
            return next(self._inner)
        handed, batch = self._order.handed, next(self._inner)
        try:
            return transformed(batch, self._transform)
        except BaseException:
            self._order.handed = handed  # a state that is saved now must not skip this batch
            raise

    def _shutdown_workers(self) -> None:
        if isinstance(self._inner, LoaderPass):
            self._inner._shutdown_workers()
