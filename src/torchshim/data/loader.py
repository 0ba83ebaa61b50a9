"""libtorch's `StatelessDataLoader`, as Java's `JavaDistributedRandomTensorDataLoader` has it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torchshim._checks import instance
from torchshim._frames import user_stacklevel
from torchshim._native import _ffi
from torchshim._native.handle import Handle
from torchshim._native.library import check, lib, take
from torchshim.data.options import DataLoaderOptions
from torchshim.data.passes import Pass
from torchshim.data.position import Position
from torchshim.data.python_dataset import Collate, PythonDataset
from torchshim.data.samplers import Sampler
from torchshim.data.shutdown import stop_workers_at_exit
from torchshim.data.tensor_dataset import TensorDataset
from torchshim.errors import ClosedError
from torchshim.tensor import Tensor, Wrapper, as_tensor


class _Parts(NamedTuple):
    dataset: TensorDataset | PythonDataset
    position: Position
    wrappers: list[Wrapper]  # one for each column, or one for all


def _overrides(instance: object, base: type, *names: str) -> bool:
    return any(
        getattr(type(instance), name, None) is not getattr(base, name, None) for name in names
    )


def _rewrapped(batch: tuple[Tensor, ...], wrappers: list[Wrapper]) -> tuple[Any, ...]:
    columns = zip(batch, wrappers, strict=True)
    return tuple(take(lib.ts_tensor_get(column._ptr), wrap) for column, wrap in columns)


class DistributedRandomTensorDataLoader(Handle, struct="ts_loader"):
    """Batches of one rank's rows. Each complete pass moves on to the next epoch.

    `dataset` is a `TensorDataset`, or any object with `__len__` and `__getitem__`, whose examples
    go through `collate_fn` or torch's `default_collate`.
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
        self._set_up(
            dataset, sampler, DataLoaderOptions() if options is None else options, collate_fn
        )

    def _set_up(
        self,
        dataset: Any,
        sampler: Sampler,
        options: DataLoaderOptions,
        collate_fn: Collate | None,
        with_mask: bool = False,
        pin_memory: bool = False,
    ) -> None:
        sampler = Sampler.cast(instance("sampler", sampler, Sampler))
        if _overrides(sampler, Sampler, "__iter__", "__len__", "next"):
            raise TypeError(
                f"the loader reads its sampler in C++, and would ignore the order that "
                f"{type(sampler).__name__} defines: reorder the dataset instead"
            )
        resolved = instance("options", options, DataLoaderOptions)._resolved()
        source: TensorDataset | PythonDataset
        if isinstance(dataset, TensorDataset) and not _overrides(
            dataset, TensorDataset, "__len__", "__getitem__", "__getitems__"
        ):
            if collate_fn is not None:
                raise ValueError("a TensorDataset does its own batching, so it takes no collate_fn")
            source = TensorDataset.cast(dataset)
            wrappers = dataset._wrappers + [dataset._mask_wrapper()] * with_mask
        else:
            source = PythonDataset(dataset, collate_fn, with_mask, pin_memory)
            wrappers = [as_tensor]
        if len(source) != sampler.size:
            raise ValueError(
                f"the sampler covers {sampler.size} rows, but the dataset has {len(source)}"
            )
        self._own(
            lib.ts_loader_new(source._ptr, sampler._ptr, resolved._ptr, with_mask, pin_memory)
        )
        wrappers = wrappers[:1] if len(set(wrappers)) == 1 else wrappers
        self._open_parts = _Parts(source, Position(sampler, resolved), wrappers)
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
        return Sampler.cast(self._parts.position.sampler)

    @property
    def dataset(self) -> Any:
        source = self._parts.dataset
        return source.dataset if isinstance(source, PythonDataset) else TensorDataset.cast(source)

    def set_epoch(self, epoch: int) -> None:
        """Names the next pass. Naming the epoch of a loaded state keeps its position."""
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
        return position.batches_in(len(position.sampler))

    def __iter__(self) -> Iterator[Any]:
        """Starts a pass, which ends any earlier one. A pass that was left early starts again."""
        dataset, position, _ = self._parts
        with position.lock:
            start = position.next_start()
            number, batches = take(lib.ts_loader_begin(self._ptr, *start, len(dataset)))
            progress = position.begin(start, batches, id(self))
        return Pass(
            progress,
            functools.partial(self._fetch, number),
            position.finish,
            position.reopen,
            position.options.timeout,
        )

    def _fetch(self, number: int, received: int, interrupted: bool) -> tuple[int, list[Any]] | None:
        wrappers = self._parts.wrappers
        wrap = wrappers[0] if len(wrappers) == 1 else as_tensor
        fetched: tuple[int, list[Any]] | None = take(
            lib.ts_loader_next(self._ptr, number, received, interrupted), wrap
        )
        if fetched is None or len(wrappers) == 1:
            return fetched
        return fetched[0], [_rewrapped(batch, wrappers) for batch in fetched[1]]

    def _summary(self) -> str:
        return f"{len(self)} batches of {self.options.batch_size}, {self.sampler._summary()}"
