"""`DataLoader`: torch's class, with the native gather behind it."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from torch.utils import data

from torchshim.data.batch_iterator import Transform, checked_transform, transformed
from torchshim.data.cursor import Progress
from torchshim.data.dropin.inspection import Inspection
from torchshim.data.dropin.loader_pass import LoaderPass
from torchshim.data.dropin.opener import Opener
from torchshim.data.dropin.readers import Reader
from torchshim.data.dropin.reading_mode import Mode, mode_of
from torchshim.data.dropin.resume_state import ResumeState, replayed_order
from torchshim.data.dropin.resumer import Resumer
from torchshim.data.dropin.sampler_chain import samplers_in
from torchshim.data.frameworks.accelerate import watch_accelerate
from torchshim.data.frameworks.distributed_checkpoint import watch_distributed_checkpoint
from torchshim.data.gathering import Gathering
from torchshim.data.python_dataset import Collate
from torchshim.data.randomness import saved_randomness
from torchshim.data.samplers import Sampler
from torchshim.data.tensor_dataset import TensorDataset, is_frame, is_table

T_co = TypeVar("T_co", covariant=True)

_NUMBERING = (
    data.SequentialSampler,
    data.RandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    Sampler,
)


def _as_dataset(given: Any, sampler: object) -> Any:
    if is_frame(given):
        return TensorDataset.from_table(given)
    if not is_table(given):
        return given
    innermost = samplers_in(sampler)[-1]
    if innermost is not None and not isinstance(innermost, _NUMBERING):
        return given  # the sampler may yield the dict's keys
    if any(getattr(innermost, name, None) is given for name in ("dataset", "data_source")):
        raise TypeError(
            "the sampler has counted the dict's columns as rows: give it and the loader "
            "torchshim.TensorDataset.from_table(columns)"
        )
    return TensorDataset.from_table(given)


class Collation:
    """A `collate_fn` and then a transform, for a library that copies a loader into its own."""

    def __init__(self, collate_fn: Collate, transform: Transform) -> None:
        self.collate_fn, self.transform = collate_fn, transform

    def __call__(self, examples: Any) -> Any:
        return transformed(self.collate_fn(examples), self.transform)


class _Timeout(float):
    """A `timeout` that refers to its loader, so that a framework's copy can find the original."""

    loader: weakref.ref[DataLoader[Any]]

    def __reduce__(self) -> Any:
        return float, (float(self),)


@dataclasses.dataclass
class _Extras:
    """All that we add to a loader, under one name that no subclass is likely to use."""

    gathering: Gathering
    transform: Transform | None
    resumer: Resumer = dataclasses.field(init=False)
    copy: weakref.ref[DataLoader[Any]] | None = None  # the copy that a framework reads instead
    is_read_ahead: bool = False  # Accelerate reads one batch ahead of the loop
    why_not_resumable: str | None = None


def _add_extras(loader: DataLoader[Any], transform: Transform | None) -> None:
    gathering = Gathering(loader.dataset, vars(loader)["collate_fn"])
    extras = vars(loader)["_torchshim"] = _Extras(gathering, transform)
    extras.resumer = Resumer(_inspected(loader))


def _transform_of(loader: DataLoader[Any]) -> Transform | None:
    """The transform to apply. A subclass's own `transform` attribute is left to the subclass."""
    return loader.transform if type(loader) is DataLoader else loader._torchshim.transform


def _mode_of(loader: DataLoader[Any]) -> Mode:
    extras, collate_fn = loader._torchshim, vars(loader)["collate_fn"]
    if (
        extras.gathering.dataset is not loader.dataset
        or extras.gathering.collate_fn is not collate_fn
    ):
        extras.gathering = Gathering(loader.dataset, collate_fn)
    return mode_of(loader, extras.gathering)


def _inspected(loader: DataLoader[Any]) -> Inspection:
    return Inspection(loader, _mode_of(loader), _transform_of(loader))


def _in_use(loader: DataLoader[Any]) -> DataLoader[Any]:
    """The loader whose state is this one's: itself, or the copy that a framework reads."""
    copy = None if loader._torchshim.copy is None else loader._torchshim.copy()
    if copy is not None:
        return _in_use(copy)
    if loader._torchshim.why_not_resumable:
        raise ValueError(loader._torchshim.why_not_resumable)
    return loader


class DataLoader(data.DataLoader[T_co]):
    """torch's DataLoader, with the same arguments and from the same seed the same batches.

    A dataset that only reads memory is read in whole batches: see `native` and `explain`. Any
    other runs on torch's own machinery, worker processes included. `transform` is applied to each
    batch as it is handed out.
    """

    transform: Transform | None = None
    _torchshim: _Extras

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Any = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Any = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        transform: Transform | None = None,
    ) -> None:
        is_ours = isinstance(collate_fn, Collation)
        if is_ours and transform in (None, collate_fn.transform):
            collate_fn, transform = collate_fn.collate_fn, collate_fn.transform
        super().__init__(
            _as_dataset(dataset, sampler if batch_sampler is None else batch_sampler),
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        # Lightning records attribute assignments, and repeats them on its copy of this loader.
        if transform is not None:
            self.transform = checked_transform(transform)
        _add_extras(self, transform)
        # Fabric's wrapper copies only the instance's `__dict__`, and would not see the property.
        if type(self).native is DataLoader.native:
            vars(self)["native"] = self._torchshim.resumer.inspection.mode.refusal is None
        original = timeout.loader() if isinstance(timeout, _Timeout) else None
        is_sharded = isinstance(self.sampler, data.DistributedSampler)
        if original is not None and original.dataset is self.dataset and is_sharded:
            # This is Lightning's or Fabric's sharded copy.
            original._torchshim.copy = weakref.ref(self)

    @property
    def native(self) -> bool:
        """Whether whole batches are gathered at once, without reading the dataset row by row."""
        attributes = vars(self)
        return (
            attributes["_own_native"] if "_own_native" in attributes else not _mode_of(self).refusal
        )

    @native.setter
    def native(self, value: Any) -> None:
        vars(self)["_own_native"] = value  # a subclass may use the name for something else

    def explain(self) -> str:
        """How batches are made, or the line that keeps the loader from being native."""
        return _mode_of(self).explanation(self)

    @property
    def collate_fn(self) -> Any:
        collate_fn = vars(self)["collate_fn"]
        transform = _transform_of(self) if "_torchshim" in vars(self) else None
        return collate_fn if transform is None else Collation(collate_fn, transform)

    @collate_fn.setter
    def collate_fn(self, collate_fn: Any) -> None:
        vars(self)["collate_fn"] = collate_fn

    @property
    def timeout(self) -> float:
        watch_accelerate()  # Accelerate reads `timeout` just before it copies a loader
        timeout: float = vars(self)["timeout"]
        return timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        vars(self)["timeout"] = timeout = _Timeout(seconds)
        timeout.loader = weakref.ref(self)

    def __iter__(self) -> Any:
        return LoaderPass(self)

    def _begin_pass(self, progress: Progress) -> Reader | Callable[[], Reader]:
        extras = self._torchshim
        extras.copy = None
        extras.resumer.follow(inspection := _inspected(self))
        opener = Opener(self, inspection, extras.resumer.epochs, extras.gathering)
        return extras.resumer.begin(opener, progress)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out so far, in values that JSON can hold."""
        watch_distributed_checkpoint()  # `dcp.load` calls this first, to fill in the result
        loader = _in_use(self)
        if (progress := loader._latest_progress) is None:
            loader._torchshim.resumer.follow(_inspected(loader))
        is_ahead = loader._torchshim.is_read_ahead and progress and not progress.finished
        return loader._state_after(progress.handed - 1 if progress and is_ahead else None)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes all later batches those of the run that saved the state.

        On the rank that saved it, it restores the generators that the data may draw from. Raises
        ValueError if the state is from a loader with other batches, or with another split.
        """
        loader = _in_use(self)
        loader._torchshim.resumer.follow(_inspected(loader))
        if hasattr(state, "load_into"):  # from the Lightning callback, which decides how to load it
            state.load_into(loader)
        else:
            loader._torchshim.resumer.load_state_dict(state)

    # These serve the files in `frameworks/`.
    @property
    def _latest_progress(self) -> Progress | None:
        return self._torchshim.resumer.cursor.current()

    def _state_after(self, batches: int | None, in_step: bool = False) -> dict[str, Any]:
        return self._torchshim.resumer.state_dict(batches, in_step)

    def _keep_history(self, peek_length: int | None) -> None:
        self._torchshim.resumer.peek_length = peek_length
        self._torchshim.resumer.keeps_history = True

    def _load_batch_count(self, batches: int) -> None:
        """Makes the next pass skip that many batches of whatever order it draws."""
        resumer = self._torchshim.resumer
        randomness = saved_randomness(resumer.inspection.rank, {})
        resumer.load(
            ResumeState(randomness, replayed_order({}, {}, batches, batches), batches=batches)
        )

    def _copy_with(self, dataset: Any, **arguments: Any) -> DataLoader[Any]:
        copy = DataLoader[Any](dataset, **arguments)
        self._torchshim.copy = weakref.ref(copy)
        return copy

    def __getstate__(self) -> dict[str, Any]:
        """Stores torchshim's part as a `state_dict`, so that pickles name no internal class."""
        extras = self._torchshim
        is_loaded = extras.resumer.loaded and extras.resumer.inspection.our_sampler is None
        state = extras.resumer.state_dict() if is_loaded else None
        return {**vars(self), "_iterator": None, "_torchshim": (extras.transform, state)}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        transform, state = attributes["_torchshim"]
        vars(self).update((k, v) for k, v in attributes.items() if k != "_torchshim")
        self.timeout = attributes["timeout"]
        _add_extras(self, transform)
        if state is not None:
            self._torchshim.resumer.load_state_dict(state)
