"""The indices of one pass, drawn from the sampler no sooner than torch would draw them."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from torchshim.data.cursor import Place, Span
from torchshim.data.dropin.draw_log import DrawLog
from torchshim.data.dropin.epochs import Epochs
from torchshim.data.dropin.sampler_attributes import SamplerAttributes
from torchshim.data.generators import GLOBAL_NAMES
from torchshim.data.indices import as_rows, packed_rows, unpacked_rows
from torchshim.data.samplers import Sampler
from torchshim.data.variables import Snapshot, Variables, only

Mark = dict[str, Any]
"""How far something has been read, in values that `encoding.packed` takes."""

_END = object()
_LOGGED_DRAWS = 64


def _version_1_check(indices: Any) -> int:
    rows = as_rows(indices := unpacked_rows(indices))
    return zlib.crc32(ascii(indices if rows is None else rows.tolist()).encode())


class OrderDiffers(ValueError):
    def __init__(self, from_the_start: bool) -> None:
        self.from_the_start = from_the_start
        advice = (
            "Make the loader as it was made then. A sampler of your own may need a seed, an "
            "`epoch`, or state_dict() and load_state_dict()"
            if from_the_start
            else "It draws from a generator that other code uses too: give it one of its own"
        )
        super().__init__(
            f"the sampler does not give the saved pass's order again, so resuming would miss or "
            f"repeat rows. {advice}"
        )


class Order:
    """Numbered batches of indices. For the native gather, a batch is the bytes of int64 rows."""

    def __init__(self, sampler: Any, variables: Variables, epochs: Epochs, is_native: bool) -> None:
        self.sampler, self.variables, self._epochs = sampler, variables, epochs
        self._is_native = is_native
        # Makes `open` do nothing, as torch's worker iterator opens its sampler twice.
        self.is_open_for_good = False
        self._is_replaying = False

    def open(self) -> None:
        if self.is_open_for_good:
            return
        if not self._is_replaying:
            self._epochs.settle()
        # Batches that were drawn and may yet be needed, each with the count of the rows before it.
        self.waiting: dict[int, tuple[Any, int]] = {}
        self.drawn = self.rows = 0
        self.exhausted = False
        self._opened, self._first = self.variables.snapshot(), Snapshot()
        self._open_sampler()
        self.epoch = self.epoch_as_left = self._epochs.current

    def _open_sampler(self) -> None:
        self._batches: Iterator[Any] = iter(self.sampler)

    def _before_first_draw(self) -> None:
        if not self._is_replaying:
            self._epochs.settle()
        self._first = only(self.variables.snapshot(), "epoch", "generator", *GLOBAL_NAMES)
        self.epoch = self._epochs.current

    @property
    def epochs_at_opening(self) -> Snapshot:
        return only(self._first or self._opened, "epoch")

    def note_epoch(self) -> None:
        """Records the epoch after a read, as a sampler or stream may advance it by itself."""
        if self.epoch is not None:
            self.epoch_as_left = self._epochs.current

    def _next_indices(self) -> Any:
        return next(self._batches, _END)

    def _took(self, indices: Any) -> Any:
        """Counts a batch of indices, and returns it in the form that `waiting` stores."""
        return (self._is_native and packed_rows(indices)) or indices

    def draw(self) -> bool:
        """Adds the next batch to `waiting`. Returns False once there is none."""
        if self.exhausted:
            return False
        if not self.drawn:
            self._before_first_draw()
        indices, first_row = self._next_indices(), self.rows
        self.note_epoch()
        if indices is _END:
            self.exhausted = True
            return False
        self.waiting[self.drawn], self.drawn = (self._took(indices), first_row), self.drawn + 1
        return True

    def mark(self, received: int | None) -> Mark:
        """The order's position. `received` is the batch in `waiting` that the user has, if any."""
        return {
            "opened": self._opened,
            "first": self._first,
            "drawn": self.drawn + self.exhausted,
            "pending": [number for number in self.waiting if number != received],
            "uses": [],  # the generators that decide the order
        }

    def reopen(self, mark: Mark, states: Snapshot | None = None) -> None:
        """Opens the sampler as the saved pass did."""
        self._is_replaying, self.is_open_for_good = True, False
        self.variables.restore(only(mark["opened"], "epoch", "generator", *GLOBAL_NAMES))
        self.variables.restore(states or {})
        self.open()
        self._is_replaying, self.is_open_for_good = False, True

    def resume(self, mark: Mark, now: Snapshot, is_own: bool) -> None:
        """Draws the saved pass again, and leaves only its pending batches waiting."""
        self._replay(mark, None, is_own)

    def _replay(self, mark: Mark, states: Snapshot | None, is_own: bool) -> None:
        self.reopen(mark, states)
        self.variables.restore(mark["first"])
        log, pending = dict(mark.get("log", ())), mark["pending"]
        first_check, latest_check = mark.get("version 1 checks", (None, None))
        latest, self._is_replaying = None, True
        while self.drawn < mark["drawn"]:
            self.variables.restore(log.get(number := self.drawn, {}))
            if not self.draw():
                break
            latest = self.waiting[number][0]
            if not number and is_own and not self._starts_as(mark, latest, first_check):
                raise OrderDiffers(from_the_start=True)
            if number not in pending:
                del self.waiting[number]
        self._is_replaying = False
        if self.drawn + self.exhausted < mark["drawn"]:
            raise OrderDiffers(from_the_start=True)
        if is_own and latest_check not in (None, latest_check and _version_1_check(latest)):
            raise OrderDiffers(from_the_start=False)
        self._renumber()

    def _starts_as(self, mark: Mark, indices: Any, version_1_check: int | None) -> bool:
        return version_1_check is None or version_1_check == _version_1_check(indices)

    def _renumber(self) -> None:
        """Unordered workers leave gaps between the pending batches."""
        numbers = itertools.count(self.drawn - len(self.waiting))
        self.waiting = dict(zip(numbers, self.waiting.values(), strict=False))


class CheckedOrder(Order):
    """The order of any sampler. A checksum of all its batches proves a replay right."""

    may_draw_all_along = True
    may_be_spent = False  # the sampler's loaded state may be from the end of the previous pass

    def __init__(self, attributes: list[SamplerAttributes], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._attributes = attributes

    def _open_sampler(self) -> None:
        self._changed = [each.changed() for each in self._attributes]
        self._log = DrawLog(self.variables, _LOGGED_DRAWS)
        self._checks = [0, 0]  # after the first batch, and after the latest
        self._batches = self._log.run(-1, lambda: iter(self.sampler))
        self._log.entries.clear()

    def _next_indices(self) -> Any:
        take: Callable[[], Any] = super()._next_indices
        if self.drawn:
            return self._log.run(self.drawn, take) if self._log.watched else take()
        indices = self._log.run(0, take)
        if indices is _END and self.may_be_spent:
            self._opened = self.variables.snapshot()
            self._open_sampler()
            self._before_first_draw()
            indices = self._log.run(0, take)
        # Reading a generator's state is slow, so watch only those that the first batch used: a
        # sampler that uses one nearly always does so at once.
        self._log.watched = sorted(self._log.used) if self.may_draw_all_along else []
        return indices

    def _took(self, indices: Any) -> Any:
        packed = packed_rows(indices) if self._is_native else None
        rows = None if packed else as_rows(indices)
        data = packed or (ascii(indices).encode() if rows is None else rows.tobytes())
        check = zlib.crc32(data, self._checks[1])
        self._checks = [self._checks[0] if self.drawn else check, check]
        return packed or indices

    def mark(self, received: int | None) -> Mark:
        details = {
            "checks": self._checks,
            "log": list(self._log.entries),
            "attributes": self._changed,
        }
        return super().mark(received) | details | {"uses": sorted(self._log.used)}

    def _starts_as(self, mark: Mark, indices: Any, version_1_check: int | None) -> bool:
        is_same = "checks" not in mark or mark["checks"][0] == self._checks[0]
        return is_same and super()._starts_as(mark, indices, version_1_check)

    def resume(self, mark: Mark, now: Snapshot, is_own: bool) -> None:
        # The first try is without the sampler's state, which may hold the end of the pass before.
        saved_states = only(mark["opened"], "state"), only(now, "state sampler")
        tries = [None, *saved_states] if self.variables.stateful and is_own else [None]
        starts_alike = False
        for states in tries:
            for attributes, changed in zip(
                self._attributes, mark.get("attributes", ()) if is_own else (), strict=False
            ):
                attributes.restore(changed)
            try:
                self._replay(mark, states, is_own)
            except OrderDiffers as error:
                starts_alike |= not error.from_the_start
                continue
            if not is_own or self._checks == mark.get("checks", self._checks):
                return
            starts_alike = True
        if starts_alike or len(tries) == 1 or mark["pending"]:
            raise OrderDiffers(from_the_start=not starts_alike)
        # No replay matched, so rely on the sampler's own saved state.
        self.reopen(mark, saved_states[1])
        self.drawn, self._checks, self._first = (
            mark["drawn"],
            mark.get("checks", [0, 0]),
            mark["first"],
        )


class ElasticOrder(Order):
    """The order of one of our samplers, which resumes by itself."""

    span: Span | None = None

    def __init__(self, ours: Sampler, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ours = ours

    def _before_first_draw(self) -> None:
        super()._before_first_draw()
        self.span = self._ours._span(self._ours._next_start(), 1, False)

    def _took(self, indices: Any) -> Any:
        self.rows += 1 if self.sampler is self._ours else len(indices)
        return super()._took(indices)

    def is_renamed(self) -> bool:
        return self._ours._cursor.named is not None

    def is_past(self) -> bool:
        return self.span is not None and self._ours.epoch != self.span.start.epoch

    def place(self, received: int | None, is_over: bool) -> Place:
        """Raises ValueError if the batches that the user has had are not the first ones."""
        pending = [number for number in self.waiting if number != received]
        if pending and len(pending) != self.drawn - pending[0]:
            raise ValueError(
                "with in_order=False, the batches so far are not a prefix of the epoch, so no "
                "state of an ElasticSampler can resume it exactly: save between epochs"
            )
        rows = self.waiting[pending[0]][1] if pending else self.rows
        return self.span.place_after(rows, is_over) if self.span else self._ours._next_start()

    def tasks(self, received: int | None) -> list[Any]:
        """The indices that workers were given, but whose batches the user has not had."""
        waiting = () if self._is_native else self.waiting.items()
        return [indices for number, (indices, _) in waiting if number != received]

    def resume(self, mark: Mark, now: Snapshot, is_own: bool) -> None:
        self.reopen(mark)
