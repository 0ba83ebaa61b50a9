"""Samplers: which rows each rank reads, and in what order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import ClassVar

from torchshim._checks import INT64_MAX, flag, instance, integer
from torchshim._native import _ffi
from torchshim._native.handle import Handle
from torchshim._native.library import check, constants, lib, take, take_typed

MAX_REPLICAS = 2**24
MAX_EPOCH = INT64_MAX - 1
_MAX_LIST_LENGTH = 2**28
_ITERATION_BLOCK = 4096
_REMAINDERS = {"pad": constants.TS_PAD, "drop": constants.TS_DROP, "uneven": constants.TS_UNEVEN}


class Sampler(Handle):
    """What both samplers share. Iterating gives this rank's rows for the current epoch."""

    _ptr: _ffi.ts_sampler

    _max_size: ClassVar[int]
    _num_replicas: int
    _rank: int
    _uneven = False

    def _create(
        self,
        create: Callable[..., _ffi.NewHandle],
        size: int,
        num_replicas: int,
        rank: int,
        *settings: int,
    ) -> None:
        num_replicas = integer("num_replicas", num_replicas, 1, MAX_REPLICAS)
        rank = integer("rank", rank, 0, num_replicas - 1)
        self._own(create(integer("size", size, 0, self._max_size), num_replicas, rank, *settings))
        self._num_replicas, self._rank = num_replicas, rank

    def _epoch_changes(self) -> int:
        return check(lib.ts_sampler_epoch_changes(self._ptr))

    @property
    def size(self) -> int:
        """Rows in the whole dataset."""
        return check(lib.ts_sampler_size(self._ptr))

    @property
    def num_replicas(self) -> int:
        self._require_open()
        return self._num_replicas

    @property
    def rank(self) -> int:
        self._require_open()
        return self._rank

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
        return self._rows(self.epoch, len(self))

    def _rows(self, epoch: int, length: int) -> Iterator[int]:
        for first in range(0, length, _ITERATION_BLOCK):
            yield from take(lib.ts_sampler_slice(self._ptr, epoch, first, _ITERATION_BLOCK))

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

    def __init__(
        self, size: int, num_replicas: int = 1, rank: int = 0, allow_duplicates: bool = True
    ) -> None:
        allow_duplicates = flag("allow_duplicates", allow_duplicates)
        self._create(lib.ts_sampler_new_random, size, num_replicas, rank, allow_duplicates)
        self._allow_duplicates = allow_duplicates

    def _summary(self) -> str:
        return f"{super()._summary()}, allow_duplicates={self._allow_duplicates}"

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
    """

    _max_size = 2**60

    def __init__(
        self,
        size: int,
        num_replicas: int = 1,
        rank: int = 0,
        *,
        seed: int = 0,
        shuffle: bool = True,
        remainder: str = "pad",
    ) -> None:
        seed, shuffle = integer("seed", seed, 0, 2**64 - 1), flag("shuffle", shuffle)
        if instance("remainder", remainder, str) not in _REMAINDERS:
            raise ValueError(f"remainder must be 'pad', 'drop' or 'uneven', not {remainder!r}")
        settings = seed, shuffle, _REMAINDERS[remainder]
        self._create(lib.ts_sampler_new_elastic, size, num_replicas, rank, *settings)
        self._seed, self._shuffle, self._remainder = seed, shuffle, remainder
        self._uneven = remainder == "uneven"

    def _summary(self) -> str:
        order = f"seed {self._seed}" if self._shuffle else "not shuffled"
        return f"{super()._summary()}, {order}, remainder={self._remainder!r}"

    def _order_key(self) -> dict[str, object]:
        return {
            "sampler": "ElasticSampler",
            "size": self.size,
            "seed": self._seed,
            "shuffle": self._shuffle,
        }
