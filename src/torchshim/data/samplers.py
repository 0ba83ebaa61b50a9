"""Samplers: which rows each rank reads, and in what order."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from torchshim._checks import flag, instance, integer
from torchshim._native import _ffi
from torchshim._native.library import check, constants, ffi, lib, take, take_typed
from torchshim._workarounds.frameworks import framework_sharding_again
from torchshim.data.pickling import Rebuildable
from torchshim.data.places import MAX_EPOCH, Cursor, Place, Resume, resume_from, state_at

if TYPE_CHECKING:
    from torchshim._arrays import Array

MAX_REPLICAS = 2**24
_MAX_LIST_LENGTH = 2**28
_ITERATION_BLOCK = 4096
_REMAINDERS = {"pad": constants.TS_PAD, "drop": constants.TS_DROP, "uneven": constants.TS_UNEVEN}


@dataclasses.dataclass
class _Shared:
    """What changes in a sampler, for all its aliases."""

    ranks: tuple[int, int]  # how many, and this one
    resume: Resume = dataclasses.field(default_factory=Resume)
    reader: Cursor | weakref.WeakMethod[Callable[[], Place]] | None = None  # the latest one


def _checked_ranks(num_replicas: int, rank: int) -> tuple[int, int]:
    num_replicas = integer("num_replicas", num_replicas, 1, MAX_REPLICAS)
    return num_replicas, integer("rank", rank, 0, num_replicas - 1)


class Sampler(Rebuildable):
    """What both samplers share. Iterating gives this rank's rows for the current epoch."""

    _ptr: _ffi.ts_sampler

    _max_size: ClassVar[int]
    _shared: _Shared
    _shuffle: bool = True
    _uneven: bool = False

    def _create(
        self,
        create: Callable[..., _ffi.NewHandle],
        size: int,
        num_replicas: int,
        rank: int,
        *settings: object,
    ) -> None:
        ranks = _checked_ranks(num_replicas, rank)
        self._own(create(integer("size", size, 0, self._max_size), *ranks, *settings))
        self._shared = _Shared(ranks)

    @property
    def _ranks(self) -> tuple[int, int]:
        self._require_open()
        return self._shared.ranks

    def _epoch_changes(self) -> int:
        return check(lib.ts_sampler_epoch_changes(self._ptr))

    @property
    def size(self) -> int:
        """Rows in the whole dataset."""
        return check(lib.ts_sampler_size(self._ptr))

    @property
    def num_replicas(self) -> int:
        return self._ranks[0]

    @property
    def rank(self) -> int:
        return self._ranks[1]

    @property
    def index(self) -> int:
        """Where `next` stands, counted over all ranks as libtorch does: from `rank * len(self)`."""
        return check(lib.ts_sampler_index(self._ptr))

    @property
    def epoch(self) -> int:
        return check(lib.ts_sampler_epoch(self._ptr))

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of an epoch's order, and names a loader's next pass."""
        check(lib.ts_sampler_set_epoch(self._ptr, integer("epoch", epoch, 0, MAX_EPOCH)))

    def reset(self, new_size: int | None = None) -> None:
        """Goes back to the start of the current epoch's order."""
        size = self.size if new_size is None else integer("new_size", new_size, 0, self._max_size)
        check(lib.ts_sampler_reset(self._ptr, size))

    def next(self, batch_size: int) -> list[int] | None:
        """Up to `batch_size` more rows, or None at the end."""
        count = min(integer("batch_size", batch_size, 1, 2**64 - 1), max(len(self), 1))
        count = integer("batch_size", count, 1, _MAX_LIST_LENGTH)
        return take_typed(lib.ts_sampler_next(self._ptr, count))

    def __len__(self) -> int:
        """Rows for this rank in one epoch."""
        return check(lib.ts_sampler_length(self._ptr))

    def __iter__(self) -> Iterator[int]:
        if self.num_replicas > 1 and (advice := framework_sharding_again()):
            raise ValueError(
                f"this {type(self).__name__} gives one rank's rows already, and sharing those out "
                f"again would lose the others. Make it for one rank, or {advice}"
            )
        start = self._next_start()
        cursor = Cursor(start, self.num_replicas, self.size, self._epoch_changes())
        self._shared.reader = cursor
        return self._rows(cursor)

    def _rows(self, cursor: Cursor) -> Iterator[int]:
        for first in itertools.count(0, _ITERATION_BLOCK):
            rows = take(lib.ts_sampler_slice(self._ptr, *cursor.start, first, _ITERATION_BLOCK))
            cursor.fetched, cursor.block = first + len(rows), iter(rows)
            yield from cursor.block
            if len(rows) < _ITERATION_BLOCK:
                cursor.exhausted = True
                return

    def _next_start(self) -> Place:
        """A loaded place holds until an iteration has gone from it to the end."""
        reader = self._shared.reader
        if isinstance(reader, Cursor) and reader.place.epoch > reader.start.epoch:
            self._shared.resume = Resume()
        return self._shared.resume.start(self.epoch, self.size)

    def _take_loaded_place(self) -> Resume | None:
        """For a native loader, which then keeps the place itself."""
        self._next_start()
        resume, self._shared.resume = self._shared.resume, Resume()
        return resume if resume.is_loaded else None

    def _report_place_of(self, place: Callable[[], Place]) -> None:
        self._shared.reader = weakref.WeakMethod(place)

    def _place(self) -> Place:
        reader = self._shared.reader
        if isinstance(reader, Cursor):
            if reader.epoch_changes == self._epoch_changes():
                return reader.place
        elif reader is not None and (place := reader()):
            return place()
        return self._next_start()

    def state_dict(self) -> dict[str, Any]:
        """The place after the rows that the latest iteration has given, as a loader's state.

        It assumes that every rank has had as many. `next` has a cursor of its own, which is not
        counted.
        """
        return state_at(self._place(), self._order_key())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration finish the epoch of any rank's state.

        Raises ValueError if the state is for another order of rows.
        """
        resume = resume_from(state, self._order_key(), self.size)
        Sampler.set_epoch(self, resume.epoch)
        self._shared.resume, self._shared.reader = resume, None

    def _settings(self) -> dict[str, Any]:
        self._next_start()
        return {
            "layout": (self.size, *self._ranks),
            "arguments": self._arguments(),
            "epoch": self.epoch,
            "taken": self.index - self.rank * Sampler.__len__(self),
            "resume": tuple(self._shared.resume),
        }

    def _rebuild(self, settings: dict[str, Any]) -> None:
        self._initialize(*settings["layout"], **settings["arguments"])
        Sampler.set_epoch(self, settings["epoch"])
        for first in range(0, settings["taken"], _ITERATION_BLOCK):
            Sampler.next(self, min(settings["taken"] - first, _ITERATION_BLOCK))
        self._shared.resume = Resume(*settings["resume"])

    def _arguments(self) -> dict[str, Any]:
        """What the constructor takes after the size and the ranks."""
        raise NotImplementedError

    def _initialize(self, *layout: int, **arguments: Any) -> None:
        raise NotImplementedError

    def _order_key(self) -> dict[str, object]:
        """All that a position in an epoch depends on, as a loader's state stores it."""
        raise NotImplementedError

    def _summary(self) -> str:
        return f"{self.size} rows, rank {self.rank} of {self.num_replicas}, epoch {self.epoch}"


class DistributedRandomSampler(Sampler, struct="ts_sampler"):
    """libtorch's sampler, in libtorch's order.

    It has no seed, and holds every row's index on every rank. `allow_duplicates` evens out the
    ranks by repeating the first rows; without it the last rows are dropped, in every epoch.
    """

    _max_size = 2**31
    _allow_duplicates: bool

    def __init__(
        self, size: int, num_replicas: int = 1, rank: int = 0, allow_duplicates: bool = True
    ) -> None:
        allow_duplicates = flag("allow_duplicates", allow_duplicates)
        self._create(lib.ts_sampler_new_random, size, num_replicas, rank, allow_duplicates)
        self._allow_duplicates = allow_duplicates

    def _summary(self) -> str:
        return f"{super()._summary()}, allow_duplicates={self._allow_duplicates}"

    def _arguments(self) -> dict[str, Any]:
        return {"allow_duplicates": self._allow_duplicates}

    def _initialize(self, *layout: int, **arguments: Any) -> None:
        DistributedRandomSampler.__init__(self, *layout, **arguments)  # type: ignore[arg-type]

    def _order_key(self) -> dict[str, object]:
        return {
            "sampler": "DistributedRandomSampler",
            "size": self.size,
            "num_replicas": self.num_replicas,
            "allow_duplicates": self._allow_duplicates,
        }


class ElasticSampler(Sampler, struct="ts_sampler"):
    """One order for all ranks, from size, seed and epoch alone, in constant memory.

    When the rows do not divide evenly, `remainder` says whether to "pad" by repeating the first
    rows of the order, "drop" its last rows, or leave the ranks "uneven".

    With `weights`, one for each row, the order is `size` draws with replacement.
    """

    _max_size = 2**60
    _seed: int
    _remainder: str
    _weights: Array | None = None
    _weights_digest: str | None = None

    def __init__(
        self,
        size: int,
        num_replicas: int = 1,
        rank: int = 0,
        *,
        seed: int = 0,
        shuffle: bool = True,
        remainder: str = "pad",
        weights: Any = None,
    ) -> None:
        seed, shuffle = integer("seed", seed, 0, 2**64 - 1), flag("shuffle", shuffle)
        if instance("remainder", remainder, str) not in _REMAINDERS:
            raise ValueError(f"remainder must be 'pad', 'drop' or 'uneven', not {remainder!r}")
        if weights is not None:
            from torchshim.data.weights import checked_weights, digest_of

            if not shuffle:
                raise ValueError("weights draw rows at random, so they need shuffle=True")
            weights = checked_weights(weights, integer("size", size))
        address = ffi.NULL if weights is None else ffi.from_buffer(weights)
        settings = seed, shuffle, _REMAINDERS[remainder], address
        self._create(lib.ts_sampler_new_elastic, size, num_replicas, rank, *settings)
        self._seed, self._shuffle, self._remainder = seed, shuffle, remainder
        self._uneven = remainder == "uneven"
        if weights is not None:
            self._weights, self._weights_digest = weights, digest_of(weights)

    def _set_ranks(self, num_replicas: int, rank: int) -> None:
        if (ranks := _checked_ranks(num_replicas, rank)) != self._ranks:
            check(lib.ts_sampler_set_ranks(self._ptr, *ranks))
            self._shared.ranks = ranks

    def _arguments(self) -> dict[str, Any]:
        return {
            "seed": self._seed,
            "shuffle": self._shuffle,
            "remainder": self._remainder,
            "weights": self._weights,
        }

    def _initialize(self, *layout: int, **arguments: Any) -> None:
        ElasticSampler.__init__(self, *layout, **arguments)

    def _summary(self) -> str:
        order = f"seed {self._seed}" if self._shuffle else "not shuffled"
        return f"{super()._summary()}, {order}, remainder={self._remainder!r}"

    def _order_key(self) -> dict[str, object]:
        key = {"size": self.size, "seed": self._seed, "shuffle": self._shuffle}
        if self._weights is None:
            return {"sampler": "ElasticSampler", **key}
        return {"sampler": "ElasticSampler with weights", **key, "weights": self._weights_digest}
