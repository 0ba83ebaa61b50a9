"""The epoch of a loader's samplers and dataset, which the user's loop sets behind its back."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torchshim.data.cursor import EpochShift
from torchshim.data.variables import epoch_of, set_epoch


class _SetByLoader(int):
    """An epoch that shows whether the loop has called `set_epoch` since, even with an equal one."""

    def __reduce__(self) -> Any:
        return int, (int(self),)


class Epochs:
    """It touches no sampler unless a state has been loaded."""

    def __init__(self) -> None:
        self.holders: Iterable[Any] = ()
        self.load(None, None)

    def load(self, first_unfinished: int | None, finished: int | None) -> None:
        self._shift, self.first_unfinished, self._finished = (
            EpochShift(),
            first_unfinished,
            finished,
        )
        self._set: int | None = None  # what the loader has set, and whether that shows
        self._shows = False
        self._latest_named: int | None = None

    @property
    def current(self) -> int | None:
        epoch = epoch_of(next(iter(self.holders), None))
        return None if epoch is None else int(epoch)

    def claim(self, epoch: int | None = None) -> None:
        """Sets an epoch, or the current one, in such a way that the loop's next call shows."""
        if (current := self.current) is not None:
            self._set = current if epoch is None else epoch
            for holder in self.holders:
                if epoch_of(holder) == current:
                    set_epoch(holder, _SetByLoader(self._set))
            self._shows = type(epoch_of(next(iter(self.holders)))) is _SetByLoader

    def named(self) -> int | None:
        """The epoch that the loop has asked for since the loader last set one."""
        epoch = epoch_of(next(iter(self.holders), None))
        is_ours = type(epoch) is _SetByLoader if self._shows else epoch == self._set
        return None if epoch is None or is_ours else int(epoch)

    def meant(self) -> int | None:
        """What that epoch stands for, in a loop that may count from 0 again in each run."""
        if (named := self.named()) is None:
            return None
        # A loop that names the finished epoch itself has not started counting again.
        is_repeat = named == self._finished and named > 0
        return self._shift.epoch_for(named, named if is_repeat else self.first_unfinished)

    def expect_a_new_pass(self) -> None:
        """Where a call does not show, a loop that has begun to count is taken to go on."""
        if (
            not self._shows
            and self._latest_named is not None
            and self._set == self._latest_named + 1
        ):
            self._set = None

    def settle(self) -> None:
        """Puts the epoch that the loop means in the place of the one that it has named."""
        if (named := self.named()) is None or (epoch := self.meant()) is None:
            return
        self._shift.note(named, epoch)
        self.first_unfinished = self._finished = None
        self._latest_named = named
        if epoch != named:
            self.claim(epoch)

    def claim_unless_named(self) -> None:
        if (named := epoch_of(next(iter(self.holders), None))) is not None and type(
            named
        ) is _SetByLoader:
            self.claim()

    def note_unnamed_pass(self) -> None:
        """A loop may call `set_epoch` only after each pass, and then means the next epoch."""
        if (
            self.first_unfinished is not None
            and self.named() is None
            and (current := self.current) is not None
        ):
            self.first_unfinished, self._finished = current + 1, None
            self._latest_named = 0
