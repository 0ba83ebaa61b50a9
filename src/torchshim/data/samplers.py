"""Samplers: which rows each rank reads, and in what order."""

from __future__ import annotations

import dataclasses
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from torchshim._common.argument_checks import flag, instance, integer
from torchshim._native import _ffi
from torchshim._native.library import check, constants, ffi, lib, take, take_typed
from torchshim.data.cursor import Cursor, Place, Progress, Resume, Span
from torchshim.data.ranks import GivenRanks
from torchshim.data.rebuildable import Rebuildable
from torchshim.data.sampler_state import MAX_EPOCH, read_state, state_at

if TYPE_CHECKING:
    from torchshim._common.numpy_arrays import Array

MAX_REPLICAS = 2**24
_MAX_LIST_LENGTH = 2**28
_ITERATION_BLOCK = 4096
_REMAINDERS = {"pad": constants.TS_PAD, "drop": constants.TS_DROP, "uneven": constants.TS_UNEVEN}


@dataclasses.dataclass
class _Shared:
    """The mutable state that all Python handles of one C++ sampler share."""

    ranks: tuple[int, int]  # how many, and this one
    given: GivenRanks | None = None  # set if the process group fills in either value
    is_loaders: bool = False  # a loader owns the cursor, so iterating the sampler must not move it
    cursor: Cursor = dataclasses.field(default_factory=Cursor)


class _RowProgress(Progress):
    """Counts the rows of an iteration, without slowing it down."""

    block: Iterator[int] = iter(())

    @property
    def handed(self) -> int:
        return self.fetched - operator.length_hint(self.block)


def _checked_ranks(num_replicas: int, rank: int) -> tuple[int, int]:
    num_replicas = integer("num_replicas", num_replicas, 1, MAX_REPLICAS)
    return num_replicas, integer("rank", rank, 0, num_replicas - 1)


class Sampler(Rebuildable):
    """What both samplers share. Iterating gives this rank's rows for the current epoch."""

    _ptr: _ffi.ts_sampler

    _max_size: ClassVar[int]
    _shared: _Shared
    _shuffle: bool = True
    _remainder: str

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
        """(num_replicas, rank), looked up each time, as the process group may start later."""
        self._require_open()
        shared = self._shared
        if (ranks := shared.given and shared.given.in_process_group()) and ranks != shared.ranks:
            check(lib.ts_sampler_set_ranks(self._ptr, *_checked_ranks(*ranks)))
            shared.ranks = ranks
        return shared.ranks

    @property
    def _cursor(self) -> Cursor:
        self._require_open()
        return self._shared.cursor

    def _in_step(self) -> _ffi.ts_sampler:
        """The native sampler, with the ranks and the epoch that this one has now."""
        if self._ranks and check(lib.ts_sampler_epoch(self._ptr)) != (epoch := self.epoch):
            check(lib.ts_sampler_set_epoch(self._ptr, epoch))
        return self._ptr

    if not TYPE_CHECKING:

        @property
        def __class__(self) -> type:
            """With several ranks, poses as a `DistributedSampler` so that frameworks keep it."""
            if self.closed or "torch" not in sys.modules or self.num_replicas == 1:
                return type(self)
            from torchshim.data.frameworks.sharding import as_distributed_sampler

            return as_distributed_sampler(type(self))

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
        """The position of `next`. As in libtorch, it starts at `rank * len(self)`."""
        return check(lib.ts_sampler_index(self._in_step()))

    @property
    def epoch(self) -> int:
        return self._cursor.upcoming()[0]

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of an epoch's order, and sets the epoch of a loader's next pass."""
        self._cursor.named = integer("epoch", epoch, 0, MAX_EPOCH)
        check(lib.ts_sampler_set_epoch(self._ptr, self.epoch))

    def reset(self, new_size: int | None = None) -> None:
        """Goes back to the start of the current epoch's order."""
        size = self.size if new_size is None else integer("new_size", new_size, 0, self._max_size)
        check(lib.ts_sampler_reset(self._in_step(), size))

    def next(self, batch_size: int) -> list[int] | None:
        """Up to `batch_size` more rows, or None at the end."""
        count = min(integer("batch_size", batch_size, 1, 2**64 - 1), max(len(self), 1))
        count = integer("batch_size", count, 1, _MAX_LIST_LENGTH)
        return take_typed(lib.ts_sampler_next(self._in_step(), count))

    def __len__(self) -> int:
        """Rows for this rank in one epoch."""
        return check(lib.ts_sampler_length(self._in_step()))

    def _next_start(self) -> Place:
        return self._cursor.next_start(self.size)

    def _span(self, start: Place, batch_size: int, drop_last: bool) -> Span:
        """What is left of an epoch from `start` on, for this rank."""
        size, (replicas, rank) = self.size, self._ranks
        fewest, extra = divmod(size - start.position, replicas)
        most = fewest + (extra > 0 and self._remainder != "drop")
        own = fewest + (rank < extra) if self._remainder == "uneven" else most
        batches, longest = (
            (n + (not drop_last) * (batch_size - 1)) // batch_size for n in (own, most)
        )
        return Span(start, size, replicas, batch_size, batches, longest, False, self._shuffle)

    def __iter__(self) -> Iterator[int]:
        progress = _RowProgress()
        if self._shared.is_loaders:
            return self._rows(progress, Place(self.epoch, 0))
        self._cursor.add(progress)
        start = self._next_start()
        self._cursor.settle(progress, self._span(start, 1, False))
        return self._rows(progress, start)

    def _rows(self, progress: _RowProgress, start: Place) -> Iterator[int]:
        try:
            for first in itertools.count(0, _ITERATION_BLOCK):
                rows = take(lib.ts_sampler_slice(self._ptr, *start, first, _ITERATION_BLOCK))
                progress.fetched, progress.block = first + len(rows), iter(rows)
                yield from progress.block
                if len(rows) < _ITERATION_BLOCK:
                    progress.finished = True
                    return
        finally:
            progress.iterating = False

    def state_dict(self) -> dict[str, Any]:
        """The position after the rows that the latest iteration gave, in a loader's state format.

        It assumes that every rank has received as many rows. Rows taken with `next` are not
        counted.
        """
        return state_at(self._cursor.place(self.size), self._order_key())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration finish the saved epoch. The state may come from any rank.

        Raises ValueError if the state is for another order of rows.
        """
        self._load(read_state(state, self._order_key(), self.size)[0])

    def _load(self, resume: Resume, part_length: int = 0) -> None:
        self._cursor.load(resume, part_length)
        self._shared.is_loaders = False
        check(lib.ts_sampler_set_epoch(self._ptr, resume.epoch))

    def _settings(self) -> dict[str, Any]:
        epoch, resume = self._cursor.upcoming()
        given = self._shared.given
        return {
            "layout": (self.size, *self._ranks),
            "given_ranks": given and tuple(given),
            "arguments": self._arguments(),
            "epoch": epoch,
            "taken": self.index - self.rank * Sampler.__len__(self),
            "resume": tuple(resume),
        }

    def _rebuild(self, settings: dict[str, Any]) -> None:
        self._initialize(*settings["layout"], **settings["arguments"])
        self._cursor.load(Resume(*settings["resume"]), epoch=settings["epoch"])
        for first in range(0, settings["taken"], _ITERATION_BLOCK):
            Sampler.next(self, min(settings["taken"] - first, _ITERATION_BLOCK))
        if given := settings.get("given_ranks"):
            self._shared.given = GivenRanks(*given)

    def _arguments(self) -> dict[str, Any]:
        """What the constructor takes after the size and the ranks."""
        raise NotImplementedError

    def _initialize(self, *layout: int, **arguments: Any) -> None:
        raise NotImplementedError

    def _order_key(self) -> dict[str, object]:
        """The settings that must match for a saved position to be valid, as a state stores them."""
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
        self._remainder = "pad" if allow_duplicates else "drop"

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

    The ranks that are not given come from `torch.distributed` as soon as that is running, and
    until then from RANK and WORLD_SIZE.

    When the rows do not divide evenly, `remainder` says whether to "pad" by repeating the first
    rows of the order, "drop" its last rows, or leave the ranks "uneven".

    With `weights`, one for each row, the order is `size` draws with replacement.
    """

    _max_size = 2**60
    _seed: int
    _weights: Array | None = None
    _weights_digest: str | None = None

    def __init__(
        self,
        size: int,
        num_replicas: int | None = None,
        rank: int | None = None,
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
        given = GivenRanks(num_replicas, rank)
        ranks = given.in_process_group() or given.in_environment()
        self._create(lib.ts_sampler_new_elastic, size, *ranks, *settings)
        self._shared.given = given if None in given else None
        self._seed, self._shuffle, self._remainder = seed, shuffle, remainder
        if weights is not None:
            self._weights, self._weights_digest = weights, digest_of(weights)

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
