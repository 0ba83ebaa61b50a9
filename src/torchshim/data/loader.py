"""libtorch's `StatelessDataLoader`, as Java's `JavaDistributedRandomTensorDataLoader` has it."""

from __future__ import annotations

import atexit
import functools
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from torchshim._native.arguments import instance
from torchshim._native.frames import user_stacklevel
from torchshim._native.handle import Handle
from torchshim._native.library import check, lib, take, take_typed
from torchshim.data.options import DataLoaderOptions
from torchshim.data.passes import Pass, Progress
from torchshim.data.python_dataset import Collate, PythonDataset
from torchshim.data.samplers import Sampler
from torchshim.data.tensor_dataset import TensorDataset
from torchshim.tensor import Tensor, Wrapper, as_tensor


@functools.cache
def _stop_workers_at_exit() -> None:
    atexit.register(lib.ts_loaders_stop)


class DistributedRandomTensorDataLoader(Handle, struct="ts_loader"):
    """Batches of one rank's rows. Each complete pass moves on to the next epoch.

    `dataset` is a `TensorDataset`, or any object with `__len__` and `__getitem__`, whose examples
    go through `collate_fn` or torch's `default_collate`.
    """

    def __init__(
        self,
        dataset: Any,
        sampler: Sampler,
        options: DataLoaderOptions | None = None,
        collate_fn: Collate | None = None,
    ) -> None:
        sampler = Sampler.cast(instance("sampler", sampler, Sampler))
        options = DataLoaderOptions() if options is None else options
        resolved = instance("options", options, DataLoaderOptions)._resolved()
        source: TensorDataset | PythonDataset
        if isinstance(dataset, TensorDataset):
            if collate_fn is not None:
                raise ValueError("a TensorDataset does its own batching, so it takes no collate_fn")
            source = TensorDataset.cast(dataset)
            wrappers = dataset._wrappers
        else:
            source = PythonDataset(dataset, collate_fn)
            wrappers = [as_tensor]
        if len(source) != sampler.size:
            raise ValueError(
                f"the sampler covers {sampler.size} rows, but the dataset has {len(source)}"
            )
        self._own(lib.ts_loader_new(source._ptr, sampler._ptr, resolved._ptr, False, False))
        self._shared: _Shared | None = _Shared(source, sampler, resolved, wrappers)
        if resolved.workers:
            _stop_workers_at_exit()
        if resolved.drop_last and len(self) == 0 < len(sampler):
            message = f"drop_last leaves no batch: this rank has only {len(sampler)} rows"
            warnings.warn(message, stacklevel=user_stacklevel())

    @property
    def _parts(self) -> _Shared:
        shared = self._shared
        self._require_open()
        assert shared is not None
        return shared

    def close(self) -> None:
        """Drops the loader, which stops its workers. Batches stay valid."""
        super().close()
        shared, self._shared = self._shared, None
        if shared is not None and shared.progress is not None:
            shared.progress.drop_ready()

    @property
    def options(self) -> DataLoaderOptions:
        """The options in force, with `max_jobs` resolved. They are read-only."""
        return DataLoaderOptions.cast(self._parts.options)

    @property
    def sampler(self) -> Sampler:
        return Sampler.cast(self._parts.sampler)

    def set_epoch(self, epoch: int) -> None:
        """Names the next pass."""
        self._parts.sampler.set_epoch(epoch)

    def join(self) -> None:
        """Waits for the batches in progress and ends the workers. The loader is then spent."""
        if (progress := self._parts.progress) is not None:
            progress.drop_ready()
        while not check(lib.ts_loader_join(self._ptr)):
            pass

    def __len__(self) -> int:
        """Batches in a whole epoch."""
        parts = self._parts
        batches, rest = divmod(len(parts.sampler), parts.options.batch_size)
        return batches + (rest > 0 and not parts.options.drop_last)

    def __iter__(self) -> Iterator[Any]:
        """Starts a pass, which ends any earlier one. A pass that was left early starts again."""
        parts = self._parts
        with parts.lock:
            epoch, changes = parts.sampler.epoch, parts.sampler._epoch_changes()
            number, batches = take(lib.ts_loader_begin(self._ptr, epoch, 0, len(parts.dataset)))
            if parts.progress is not None:
                parts.progress.drop_ready()
            progress = parts.progress = Progress(epoch, 0, batches, changes)
        return Pass(
            progress, functools.partial(self._fetch, number), self._finish, parts.options.timeout
        )

    def _fetch(self, number: int) -> tuple[int, list[Any]] | None:
        wrappers = self._parts.wrappers
        if len(set(wrappers)) == 1:
            return take_typed(lib.ts_loader_next(self._ptr, number), wrappers[0])
        fetched = take(lib.ts_loader_next(self._ptr, number), as_tensor)
        return fetched and (fetched[0], [_rewrapped(batch, wrappers) for batch in fetched[1]])

    def _finish(self, progress: Progress) -> None:
        parts = self._parts
        with parts.lock:
            # A set_epoch during the pass has named the next one already.
            unchanged = parts.sampler._epoch_changes() == progress.epoch_changes
            if unchanged and progress is parts.progress:
                parts.sampler.set_epoch(progress.epoch + 1)

    def _summary(self) -> str:
        parts = self._parts
        return f"{len(self)} batches of {parts.options.batch_size}, {parts.sampler._summary()}"


class _Shared:
    """What the aliases of one loader have in common."""

    def __init__(
        self,
        dataset: TensorDataset | PythonDataset,
        sampler: Sampler,
        options: DataLoaderOptions,
        wrappers: list[Wrapper],
    ) -> None:
        self.dataset = dataset
        self.sampler = sampler
        self.options = options
        self.wrappers = wrappers
        self.progress: Progress | None = None
        self.lock = threading.RLock()


def _rewrapped(batch: tuple[Tensor, ...], wrappers: list[Wrapper]) -> tuple[Any, ...]:
    return tuple(
        take(lib.ts_tensor_get(column._ptr), wrap)
        for column, wrap in zip(batch, wrappers, strict=True)
    )
