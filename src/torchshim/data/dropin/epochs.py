"""Tracks the epoch of a loader's samplers and dataset, which the user's loop sets directly."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from torchshim._common.argument_checks import is_from
from torchshim.data.cursor import EpochShift
from torchshim.data.variables import epoch_of, has_state, set_epoch


class _Watch:
    """Wraps one object's `set_epoch`, to notice even a call that leaves the epoch unchanged."""

    def __init__(self, holder: Any) -> None:
        self._holder = weakref.ref(holder)
        self.was_called = False

    def _method(self) -> functools.partial[Any]:
        holder: Any = self._holder()
        return functools.partial(type(holder).set_epoch, holder)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        self.was_called = True
        return self._method()(*arguments, **named)

    def __reduce__(self) -> Any:
        method = self._method()
        return functools.partial, (method.func, *method.args)


class Epochs:
    """Maps the epochs that the loop sets to those of a loaded state. Without one, it only reads."""

    def __init__(self) -> None:
        self.holders: Iterable[Any] = ()
        self._claimed: int | None = None  # the epoch, if the loader set it and not the loop
        self._watch: _Watch | None = None
        self.load(None, None)

    def load(self, first_unfinished: int | None, finished: int | None) -> None:
        self._shift, self._finished = EpochShift(), finished
        self.first_unfinished = first_unfinished

    @property
    def _leader(self) -> Any:
        return next(iter(self.holders), None)

    @property
    def current(self) -> int | None:
        return epoch_of(self._leader)

    def claim(self) -> None:
        """Records that the loader set the current epoch, and watches for the loop's `set_epoch`."""
        self._claimed, leader = self.current, self._leader
        # A sampler's `state_dict` may copy all its attributes, which would include the wrapper.
        is_exposed = has_state(leader) and not is_from("datasets", "IterableDataset", leader)
        can_watch = hasattr(leader, "__weakref__") and not is_exposed
        if can_watch and hasattr(type(leader), "set_epoch"):
            vars(leader)["set_epoch"] = self._watch = _Watch(leader)

    def _release(self) -> None:
        if self._watch is not None:
            vars(self._leader).pop("set_epoch", None)
        self._claimed = self._watch = None

    def claim_again(self) -> None:
        """Renews the claim after a replay, whose own `set_epoch` calls are not the loop's."""
        if self._claimed is not None:
            self.claim()

    def named(self) -> int | None:
        """The epoch that the loop has asked for, unless the loader has set one since."""
        was_called = self._watch is not None and self._watch.was_called
        return self.current if was_called or self.current != self._claimed else None

    def meant(self) -> int | None:
        """The epoch that the loop means by `named()`, as it may count from 0 in each run."""
        if (named := self.named()) is None:
            return None
        # A loop that names the finished epoch itself has not started counting again.
        is_repeat = named == self._finished and named > 0
        return self._shift.epoch_for(named, named if is_repeat else self.first_unfinished)

    def settle(self) -> None:
        """Replaces the epoch that the loop has set with the one that it means."""
        if self._claimed is None or (named := self.named()) is None:
            return
        epoch = self.meant() or 0
        self._shift.note(named, epoch)
        self.first_unfinished = self._finished = None
        if epoch == named:
            self._release()
            return
        for holder in self.holders:
            if epoch_of(holder) == named:
                set_epoch(holder, epoch)
        self.claim()

    def note_pass(self) -> None:
        """Notes a pass that began without `set_epoch`: a later call then means the next epoch."""
        if self.first_unfinished is not None and self._claimed is not None and self.named() is None:
            self.first_unfinished, self._finished = self._claimed + 1, None
