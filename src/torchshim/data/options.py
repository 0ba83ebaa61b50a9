"""`torch::data::DataLoaderOptions`."""

from __future__ import annotations

import math
from typing import Any

from torchshim._common.argument_checks import flag, integer, require_real
from torchshim._native import _ffi
from torchshim._native.library import check, constants, lib
from torchshim.data.rebuildable import Rebuildable

MAX_WORKERS = 1024
MAX_JOBS = 65_536
MAX_BATCH_SIZE = 2**40
MAX_TIMEOUT_SECONDS = 2_000_000

_UNSET = constants.TS_UNSET
_NAMES = ("batch_size", "workers", "max_jobs", "timeout", "enforce_ordering", "drop_last")


def _milliseconds(seconds: float) -> int:
    require_real("timeout", seconds, "a number of seconds or None")
    if not 0 < seconds <= MAX_TIMEOUT_SECONDS:
        raise ValueError(
            f"timeout must be above 0 and at most {MAX_TIMEOUT_SECONDS:,} seconds, not {seconds}: "
            "None waits for ever"
        )
    return max(1, math.ceil(round(seconds * 1000, 6)))


class DataLoaderOptions(Rebuildable, struct="ts_options"):
    """How a loader batches and prefetches. A loader copies them when it is made."""

    _ptr: _ffi.ts_options
    _read_only: bool = False

    def __init__(
        self,
        batch_size: int = 1,
        workers: int = 0,
        max_jobs: int | None = None,
        timeout: float | None = None,
        enforce_ordering: bool = True,
        drop_last: bool = False,
    ) -> None:
        self._own(lib.ts_options_new())
        self.batch_size = batch_size
        self.workers = workers
        self.max_jobs = max_jobs
        self.timeout = timeout
        self.enforce_ordering = enforce_ordering
        self.drop_last = drop_last

    def __setattr__(self, name: str, value: object) -> None:
        # A name from torch's DataLoader, such as num_workers, would otherwise do nothing.
        if type(self) is DataLoaderOptions and name[0] != "_" and name not in _NAMES:
            raise AttributeError(f"there is no option {name!r}, only {', '.join(_NAMES)}")
        super().__setattr__(name, value)

    def _resolved(self) -> DataLoaderOptions:
        resolved = DataLoaderOptions._adopt(lib.ts_options_resolve(self._ptr))
        resolved._read_only = True
        return resolved

    def _set(self, option: int, value: int) -> None:
        if self._read_only:
            raise AttributeError("a loader's options are read-only: make a new loader")
        check(lib.ts_options_set(self._ptr, option, value))

    @property
    def batch_size(self) -> int:
        """Rows in a batch, on each rank."""
        return check(lib.ts_options_batch_size(self._ptr))

    @batch_size.setter
    def batch_size(self, rows: int) -> None:
        self._set(constants.TS_BATCH_SIZE, integer("batch_size", rows, 1, MAX_BATCH_SIZE))

    @property
    def workers(self) -> int:
        """Native threads that load batches. With 0, the iterating thread does."""
        return check(lib.ts_options_workers(self._ptr))

    @workers.setter
    def workers(self, threads: int) -> None:
        self._set(constants.TS_WORKERS, integer("workers", threads, 0, MAX_WORKERS))

    @property
    def max_jobs(self) -> int | None:
        """How many jobs are loaded ahead. None means two per worker. Unused without workers."""
        jobs = check(lib.ts_options_max_jobs(self._ptr))
        return None if jobs == _UNSET else jobs

    @max_jobs.setter
    def max_jobs(self, jobs: int | None) -> None:
        self._set(
            constants.TS_MAX_JOBS,
            _UNSET if jobs is None else integer("max_jobs", jobs, 1, MAX_JOBS),
        )

    @property
    def timeout(self) -> float | None:
        """Seconds to wait for workers before raising, in whole milliseconds. None is for ever."""
        milliseconds = check(lib.ts_options_timeout_ms(self._ptr))
        return None if milliseconds == _UNSET else milliseconds / 1000

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._set(constants.TS_TIMEOUT_MS, _UNSET if seconds is None else _milliseconds(seconds))

    @property
    def enforce_ordering(self) -> bool:
        """Whether batches come in the sampler's order, rather than as workers finish them."""
        return check(lib.ts_options_enforce_ordering(self._ptr)) == 1

    @enforce_ordering.setter
    def enforce_ordering(self, on: bool) -> None:
        self._set(constants.TS_ENFORCE_ORDERING, flag("enforce_ordering", on))

    @property
    def drop_last(self) -> bool:
        """Whether a last batch that is not full is left out."""
        return check(lib.ts_options_drop_last(self._ptr)) == 1

    @drop_last.setter
    def drop_last(self, on: bool) -> None:
        self._set(constants.TS_DROP_LAST, flag("drop_last", on))

    def _settings(self) -> dict[str, Any]:
        # A loader without workers has resolved max_jobs to 0, which cannot be set.
        return {name: getattr(self, name) for name in _NAMES} | {"max_jobs": self.max_jobs or None}

    def _rebuild(self, settings: dict[str, Any]) -> None:
        DataLoaderOptions.__init__(self, **settings)

    def _summary(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in _NAMES)
