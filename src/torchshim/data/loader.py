"""libtorch's `StatelessDataLoader`, as Java's `JavaDistributedRandomTensorDataLoader` has it."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torchshim._checks import instance, overrides
from torchshim._frames import user_stacklevel
from torchshim._native import _ffi
from torchshim._native.library import check, lib, take, take_typed
from torchshim._native.request import Request
from torchshim._torch import gpu_stream_in_use
from torchshim.data.options import DataLoaderOptions
from torchshim.data.passes import Pass, TransformedPass
from torchshim.data.pickling import Rebuildable
from torchshim.data.places import Place, Resume
from torchshim.data.position import Position
from torchshim.data.python_dataset import Collate
from torchshim.data.ranks import GivenRanks
from torchshim.data.samplers import Sampler
from torchshim.data.shutdown import stop_workers_at_exit
from torchshim.data.sources import Reading, Source, source_for
from torchshim.data.tensor_dataset import TensorDataset
from torchshim.data.transforms import Transform
from torchshim.errors import ClosedError


@dataclasses.dataclass
class _Parts:
    """What a loader's aliases share."""

    source: Source
    reading: Reading
    transform: Transform | None
    position: Position


class DistributedRandomTensorDataLoader(Rebuildable, struct="ts_loader"):
    """Batches of one rank's rows. Each complete pass moves on to the next epoch.

    `dataset` is a `TensorDataset`, or any object with `__len__` and `__getitem__`, whose examples
    go through `collate_fn` or torch's `default_collate`. Workers are threads, which share
    the dataset's open files and random generators.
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
        given_ranks: GivenRanks | None = None,
    ) -> None:
        sampler = Sampler.cast(instance("sampler", sampler, Sampler))
        if overrides(sampler, Sampler, "__iter__", "__len__", "next"):
            raise TypeError(
                f"the loader reads its sampler in C++, and would ignore the order that "
                f"{type(sampler).__name__} defines: reorder the dataset instead"
            )
        resolved = instance("options", options, DataLoaderOptions)._resolved()
        source = source_for(dataset, reading, resolved.workers > 0)
        if len(dataset) != sampler.size:
            raise ValueError(
                f"the sampler covers {sampler.size} rows, but the dataset has {len(dataset)}"
            )
        extras = reading.with_mask, reading.pin_memory
        self._own(lib.ts_loader_new(source.native._ptr, sampler._ptr, resolved._ptr, *extras))
        position = Position(sampler, resolved, given_ranks)
        self._open_parts = _Parts(source, reading, transform, position)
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
        if parts is not None and parts.position.begun_by == id(self):  # an alias keeps its own
            parts.position.end_pass()
        super().close()

    @property
    def options(self) -> DataLoaderOptions:
        """The options in force, with `max_jobs` resolved. They are read-only."""
        return DataLoaderOptions.cast(self._parts.position.options)

    @property
    def sampler(self) -> Sampler:
        self._parts.position.follow_process_group()
        return Sampler.cast(self._parts.position.sampler)

    @property
    def dataset(self) -> Any:
        dataset, native, *_ = self._parts.source
        return TensorDataset.cast(dataset) if dataset is native else dataset

    if not TYPE_CHECKING:  # or a type checker would take any attribute for one that exists

        def __getattr__(self, name: str) -> Any:
            if name != "batch_sampler":  # which Accelerate asks for in order to rebuild a loader
                return super().__getattribute__(name)
            raise AttributeError(
                "this loader has no batch_sampler: it shards and resumes by itself, so a "
                "framework cannot rebuild it. Give the framework a torchshim.DataLoader"
            )

    def set_epoch(self, epoch: int) -> None:
        """Names the next pass that is asked for a batch. It keeps a loaded state's place."""
        self._parts.position.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the batches handed out so far, as JSON-safe values.

        It assumes that every rank has had as many. Raises ValueError in the middle of an
        unordered pass.
        """
        return self._parts.position.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass finish the epoch of any rank's state.

        Raises ValueError if the state is for another order of rows.
        """
        self._parts.position.load_state_dict(state)

    def join(self) -> None:
        """Waits for the batches in progress and ends the workers. The loader is then spent."""
        self._parts.position.end_pass()
        while not check(lib.ts_loader_join(self._ptr)):
            pass

    def __len__(self) -> int:
        """Batches in a whole epoch, also after a state was loaded."""
        position = self._parts.position
        position.follow_process_group()
        return position.batches_in(len(position.sampler))

    def __iter__(self) -> Iterator[Any]:
        """Starts a pass, which ends any earlier one. A pass that was left early starts again."""
        position, transform = self._parts.position, self._parts.transform
        progress = position.begin(self._launch, id(self))
        settle = functools.partial(position.settle, launch=self._launch)
        arguments = progress, self._fetch, settle, position, position.options.timeout
        return Pass(*arguments) if transform is None else TransformedPass(transform, *arguments)

    def _launch(self, start: Place) -> tuple[int, int]:
        parts = self._parts
        has_workers = parts.position.options.workers > 0
        if not parts.source.is_current():
            source = source_for(parts.source.dataset, parts.reading, has_workers)
            check(lib.ts_loader_set_dataset(self._ptr, source.native._ptr))
            parts.source = source
        stream = Request(gpu_stream_in_use() if has_workers else None)
        return take_typed(lib.ts_loader_begin(self._ptr, *start, len(parts.source.dataset), stream))

    def _fetch(self, number: int, received: int, interrupted: bool) -> tuple[int, list[Any]] | None:
        source = self._parts.source
        fetched: tuple[int, list[Any]] | None = take(
            lib.ts_loader_next(self._ptr, number, received, interrupted), source.wrap
        )
        if fetched is None or source.build is None:
            return fetched
        return fetched[0], list(map(source.build, fetched[1]))

    def _settings(self) -> dict[str, Any]:
        parts, position = self._parts, self._parts.position
        return {
            "dataset": parts.source.dataset,
            "sampler": position.sampler,
            "options": position.options,
            "reading": tuple(parts.reading),
            "transform": parts.transform,
            "given_ranks": position.given_ranks and tuple(position.given_ranks),
            "resume": tuple(position.resume),
        }

    def _rebuild(self, settings: dict[str, Any]) -> None:
        self._set_up(
            settings["dataset"],
            settings["sampler"],
            settings["options"],
            Reading(*settings["reading"]),
            settings["transform"],
            settings["given_ranks"] and GivenRanks(*settings["given_ranks"]),
        )
        self._parts.position.resume = Resume(*settings["resume"])

    def _summary(self) -> str:
        return f"{len(self)} batches of {self.options.batch_size}, {self.sampler._summary()}"
