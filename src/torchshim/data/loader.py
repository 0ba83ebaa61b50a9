"""The bound loader: libtorch's `StatelessDataLoader`, which `make_data_loader` returns.

JavaCPP binds the same class as `JavaDistributedRandomTensorDataLoader`.
"""

from __future__ import annotations

import dataclasses
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from torchshim._common.argument_checks import instance, overrides
from torchshim._common.stack_frames import user_stacklevel
from torchshim._native import _ffi
from torchshim._native.library import check, lib, take
from torchshim._native.request import Request
from torchshim.data.batch_iterator import BatchIterator, Transform
from torchshim.data.cursor import Progress, Resume, Span
from torchshim.data.options import DataLoaderOptions
from torchshim.data.python_dataset import Collate
from torchshim.data.ranks import GivenRanks
from torchshim.data.rebuildable import Rebuildable
from torchshim.data.sampler_state import read_state, state_at
from torchshim.data.samplers import Sampler
from torchshim.data.shutdown import stop_workers_at_exit
from torchshim.data.sources import Reading, Source, source_for
from torchshim.data.tensor_dataset import TensorDataset
from torchshim.data.torch_internals import gpu_stream_in_use
from torchshim.errors import ClosedError, TorchError

if TYPE_CHECKING:
    from torchshim.data.loader_details import LoaderDetails


class LoaderTimeout(TorchError, TimeoutError):
    pass


@dataclasses.dataclass
class _Parts:
    """The state that all Python handles of one C++ loader share."""

    source: Source
    reading: Reading
    transform: Transform | None
    sampler: Sampler
    options: DataLoaderOptions
    details: LoaderDetails
    progress: Progress | None = None  # of the latest pass
    begun_by: int | None = None  # the id of the handle that began that pass

    def end_pass(self) -> None:
        if self.progress is not None:
            self.progress.cut()


class _Pass(BatchIterator):
    def __init__(self, loader: DistributedRandomTensorDataLoader, progress: Progress) -> None:
        super().__init__(progress, loader._parts.transform, loader._parts.details.randomness)
        self._loader, self._timeout = loader, loader._parts.options.timeout
        self._launched = loader._next_span()
        self._number = loader._launch(self._launched)  # the workers start at once
        self._has_reported_failure = False
        self._waiting_since: float | None = None

    def _settle(self) -> Span:
        """`set_epoch` or a new process group may have changed the rows since the launch."""
        if (span := self._loader._next_span()) != self._launched:
            self._number, self._launched = self._loader._launch(span), span
        self._loader._parts.sampler._cursor.settle(self._progress, span)
        return span

    def _fetch(self) -> None:
        progress = self._progress
        if progress.cut_short and not progress.is_complete:
            raise ClosedError("a newer pass, a loaded state, join() or close() ended this pass")
        if progress.fetched >= (progress.span or self._settle()).batches:
            raise StopIteration
        since, self._waiting_since = self._waiting_since or time.monotonic(), None
        # A batch that failed is loaded again, unless the user has seen its error.
        retry, self._has_reported_failure = not self._has_reported_failure, False
        try:
            fetched = self._loader._fetch(self._number, progress, retry)
        except BaseException as error:
            self._has_reported_failure = not isinstance(error, KeyboardInterrupt)
            raise
        if fetched is not None:
            progress.fetched, progress.failed, self._fetched[:] = fetched[0], 0, fetched[1][::-1]
        elif self._timeout is not None and time.monotonic() - since >= self._timeout:
            raise LoaderTimeout(f"timeout: no batch came within {self._timeout:g} s")
        else:
            self._waiting_since = since

    def __length_hint__(self) -> int:
        return self._launched.batches - self._progress.handed

    def __reduce__(self) -> NoReturn:
        # A copy would end this pass when it is dropped.
        raise TypeError("a pass cannot be copied or pickled: save the loader's state_dict()")

    def __repr__(self) -> str:
        span, handed = self._launched, self._progress.handed
        return f"<Pass over epoch {span.start.epoch}, {handed} of {span.batches} batches>"


class DistributedRandomTensorDataLoader(Rebuildable, struct="ts_loader"):
    """Batches of one rank's rows. Each complete pass moves on to the next epoch.

    `dataset` is a `TensorDataset`, or any object with `__len__` and `__getitem__`, whose examples
    go through `collate_fn` or torch's `default_collate`. Workers are threads, as in
    `make_data_loader`.
    """

    _ptr: _ffi.ts_loader
    _open_parts: _Parts | None = None

    def __init__(
        self,
        dataset: Any,
        sampler: Sampler,
        options: DataLoaderOptions | None = None,
        collate_fn: Collate | None = None,
    ) -> None:
        options = DataLoaderOptions() if options is None else options
        self._set_up(dataset, sampler, options, Reading(collate_fn))

    def _set_up(
        self,
        dataset: Any,
        sampler: Sampler,
        options: DataLoaderOptions,
        reading: Reading,
        transform: Transform | None = None,
    ) -> None:
        from torchshim.data.loader_details import LoaderDetails  # which imports NumPy

        sampler = Sampler.cast(instance("sampler", sampler, Sampler))
        if overrides(sampler, Sampler, "__iter__", "__len__", "next"):
            raise TypeError(
                f"the loader reads its sampler in C++, and would ignore the order that "
                f"{type(sampler).__name__} defines: reorder the dataset instead"
            )
        resolved = instance("options", options, DataLoaderOptions)._resolved()
        source = source_for(dataset, reading, resolved)
        if len(dataset) != sampler.size:
            raise ValueError(
                f"the sampler covers {sampler.size} rows, but the dataset has {len(dataset)}"
            )
        extras = reading.with_mask, reading.pin_memory
        self._own(lib.ts_loader_new(source.native._ptr, sampler._ptr, resolved._ptr, *extras))
        details = LoaderDetails(source, reading, transform)
        self._open_parts = _Parts(source, reading, transform, sampler, resolved, details)
        if resolved.workers:
            stop_workers_at_exit()
        if resolved.drop_last and len(self) == 0 < len(sampler):
            message = f"drop_last leaves no batch: this rank has only {len(sampler)} rows"
            warnings.warn(message, stacklevel=user_stacklevel())

    @property
    def _parts(self) -> _Parts:
        if (parts := self._open_parts) is None:
            raise ClosedError("the loader is closed")
        return parts

    def close(self) -> None:
        """Drops the loader, which ends its pass and its workers. Batches stay valid."""
        parts, self._open_parts = self._open_parts, None
        if parts is not None and parts.begun_by == id(self):  # another handle's pass goes on
            parts.end_pass()
        super().close()

    @property
    def options(self) -> DataLoaderOptions:
        """The options in force, with `max_jobs` resolved. They are read-only."""
        return DataLoaderOptions.cast(self._parts.options)

    @property
    def sampler(self) -> Sampler:
        return Sampler.cast(self._parts.sampler)

    @property
    def dataset(self) -> Any:
        dataset, native, *_ = self._parts.source
        return TensorDataset.cast(dataset) if dataset is native else dataset

    if not TYPE_CHECKING:  # a type checker would otherwise accept any attribute

        def __getattr__(self, name: str) -> Any:
            if name != "batch_sampler":  # which Accelerate asks for in order to rebuild a loader
                return super().__getattribute__(name)
            raise AttributeError(
                "this loader has no batch_sampler: it shards and resumes by itself, so a "
                "framework cannot rebuild it. Give the framework a torchshim.DataLoader"
            )

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch of the next pass to be read. A loaded position in that epoch is kept."""
        self._parts.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out so far, as JSON-safe values.

        It assumes that every rank has received as many batches. Raises ValueError in the middle of
        an unordered pass.
        """
        return self._state_after(None)

    def _state_after(self, batches: int | None, in_step: bool = False) -> dict[str, Any]:
        """The state after only that many of the pass's batches, for a framework."""
        parts = self._parts
        sampler, options, progress = parts.sampler, parts.options, parts.progress
        place = sampler._cursor.place(sampler.size, batches)
        is_unordered = options.workers and not options.enforce_ordering
        if is_unordered and progress and progress.handed and place.position:
            raise ValueError(
                "with enforce_ordering=False, the batches so far are not a prefix of the epoch, "
                "so no state can resume it exactly: save between epochs, or enforce ordering"
            )
        earlier = dict(progress.history).get(batches) if progress and batches is not None else None
        return state_at(place, sampler._order_key(), parts.details.saved(sampler, place, earlier))

    @property
    def _latest_progress(self) -> Progress | None:
        return self._parts.progress

    def _keep_history(self, peek_length: int | None) -> None:
        self._parts.details.keeps_history = True

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass finish the saved epoch. The state may come from any rank.

        On the rank that saved it, it restores the generators that the data may draw from. Raises
        ValueError if the state is for another order of rows, or another split.
        """
        parts = self._parts
        resume, details = read_state(state, parts.sampler._order_key(), parts.sampler.size)
        parts.details.load(details, parts.sampler)
        parts.end_pass()
        parts.progress = None
        parts.sampler._load(resume, details.get("part_length", 0))
        parts.sampler._shared.is_loaders = True

    def join(self) -> None:
        """Waits for the batches in progress and ends the workers. No further pass can start."""
        self._parts.end_pass()
        while not check(lib.ts_loader_join(self._ptr)):
            pass

    def __len__(self) -> int:
        """Batches in a whole epoch, also after a state was loaded."""
        options = self._parts.options
        batches, rest = divmod(len(self._parts.sampler), options.batch_size)
        return batches + (rest > 0 and not options.drop_last)

    def __iter__(self) -> Iterator[Any]:
        """Starts a pass, which ends any earlier one."""
        parts, progress = self._parts, Progress()
        batches = _Pass(self, progress)
        parts.end_pass()
        parts.sampler._cursor.add(progress)
        parts.sampler._shared.is_loaders = True
        parts.details.begin_pass(parts.sampler, parts.progress)
        parts.progress, parts.begun_by = progress, id(self)
        return batches

    def _next_span(self) -> Span:
        sampler, options = self._parts.sampler, self._parts.options
        span = sampler._span(sampler._next_start(), options.batch_size, options.drop_last)
        return span._replace(moves_on=True)

    def _launch(self, span: Span) -> int:
        """Starts the native pass, and returns its number."""
        parts = self._parts
        has_workers = parts.options.workers > 0
        if not parts.source.is_current():
            source = source_for(parts.source.dataset, parts.reading, parts.options)
            check(lib.ts_loader_set_dataset(self._ptr, source.native._ptr))
            parts.source = source
            parts.details.follow(source)
        stream = Request(gpu_stream_in_use() if has_workers else None)
        return check(lib.ts_loader_begin(self._ptr, *span.start, len(parts.source.dataset), stream))

    def _fetch(self, number: int, progress: Progress, retry: bool) -> tuple[int, list[Any]] | None:
        source, details = (parts := self._parts).source, parts.details
        if details.keeps_history:
            progress.history.append((progress.handed, details.randomness.variables.snapshot()))
        fetched: tuple[int, list[Any]] | None = take(
            lib.ts_loader_next(self._ptr, number, progress.fetched, retry), source.wrap
        )
        if fetched is None or source.build is None:
            return fetched
        return fetched[0], list(map(source.build, fetched[1]))

    def _settings(self) -> dict[str, Any]:
        parts = self._parts
        return {
            "dataset": parts.source.dataset,
            "sampler": parts.sampler,
            "options": parts.options,
            "reading": tuple(parts.reading),
            "transform": parts.transform,
        }

    def _rebuild(self, settings: dict[str, Any]) -> None:
        sampler, reading = settings["sampler"], Reading(*settings["reading"])
        # Version 1 pickles store the given ranks and the resume position in the loader, not in its
        # sampler.
        if given := settings.get("given_ranks"):
            sampler._shared.given = GivenRanks(*given)
        if (resume := Resume(*settings.get("resume", ()))) != Resume():
            sampler._cursor.load(resume, epoch=sampler.epoch)
        self._set_up(
            settings["dataset"], sampler, settings["options"], reading, settings["transform"]
        )

    def _summary(self) -> str:
        return f"{len(self)} batches of {self.options.batch_size}, {self.sampler._summary()}"
