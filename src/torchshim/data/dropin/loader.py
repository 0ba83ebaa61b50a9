"""`DataLoader`: torch's class, with the native gather behind it."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from torch.utils import data

from torchshim._frames import user_stacklevel
from torchshim._workarounds.frameworks import rebuilding_framework
from torchshim.data.dropin import rebuilding
from torchshim.data.dropin.bookmark import Bookmark, randomness_of
from torchshim.data.dropin.elastic_bookmark import ElasticBookmark, our_sampler_of
from torchshim.data.dropin.gathering import Gathering, GatheringCache
from torchshim.data.dropin.known_samplers import is_stock_batching
from torchshim.data.dropin.order import Order, runs_as_given, runs_to_gather
from torchshim.data.dropin.passes import LoaderPass, NativePass, Open, TorchPass, WrappedPass
from torchshim.data.dropin.randomness import samplers_in
from torchshim.data.dropin.torch_iterators import has_own_iterator, index_sampler_of
from torchshim.data.samplers import Sampler
from torchshim.data.tensor_dataset import TensorDataset, is_frame, is_table
from torchshim.data.transforms import Transform, checked_transform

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
        return rebuilding.original_of(given)
    innermost = samplers_in(sampler)[-1]
    if innermost is not None and not isinstance(innermost, _NUMBERING):
        return given  # the sampler may yield the dict's keys
    if any(getattr(innermost, name, None) is given for name in ("dataset", "data_source")):
        raise TypeError(
            "the sampler has counted the dict's columns as rows: give it and the loader "
            "torchshim.TensorDataset.from_table(columns)"
        )
    return TensorDataset.from_table(given)


@dataclasses.dataclass
class _Extras:
    """All that we add to a loader, under one name that no subclass is likely to use."""

    cache: GatheringCache
    bookmark: Bookmark | ElasticBookmark
    transform: Transform | None
    copied_by: str | None = None  # a framework, since the latest pass of this loader


def _add_extras(loader: DataLoader[Any], transform: Transform | None) -> None:
    ours = our_sampler_of(loader)
    bookmark = Bookmark() if ours is None else ElasticBookmark(ours)
    vars(loader)["_torchshim"] = _Extras(GatheringCache(loader.dataset), bookmark, transform)


def _transform_of(loader: DataLoader[Any]) -> Transform | None:
    """A subclass that was written for torch's loader may have a `transform` that it applies."""
    return loader.transform if type(loader) is DataLoader else loader._torchshim.transform


def _gathering_of(loader: DataLoader[Any]) -> Gathering | None:
    attributes, extras = vars(loader), loader._torchshim
    if attributes["batch_sampler"] is not None:
        is_default = attributes["collate_fn"] is data.default_collate
    else:  # a BatchSampler as the sampler has each list of indices go to the dataset whole
        is_converting = attributes["collate_fn"] is data.default_convert
        is_default = is_converting and is_stock_batching(loader.sampler)
    if extras.cache.dataset is not loader.dataset:
        extras.cache = GatheringCache(loader.dataset)
    return extras.cache.refreshed() if is_default and not has_own_iterator(loader) else None


def _warn_if_copied(extras: _Extras) -> None:
    if extras.copied_by is not None:
        warnings.warn(
            f"{extras.copied_by} reads a copy of this loader, so this loader's state neither "
            f"follows nor resumes that run: see frameworks.md in torchshim's manual",
            stacklevel=user_stacklevel(),
        )


class DataLoader(data.DataLoader[T_co]):
    """torch's DataLoader, with the same arguments and from the same seed the same batches.

    Batches of tensors in memory are gathered in C++, on the calling thread: see `native`. Any other
    dataset runs on torch's own machinery, worker processes included. `transform` is applied to
    each batch as it is handed out.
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
        is_ours = isinstance(collate_fn, rebuilding.Collation)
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
        # Lightning notes assignments, and repeats them on the loader that it builds from this one.
        if transform is not None:
            self.transform = checked_transform(transform)
        _add_extras(self, transform)
        vars(self)["native"] = self.native  # Fabric's wrapper shows only what is stored here

    @property
    def native(self) -> bool:
        """Whether whole batches are gathered in C++, in which case no worker is started."""
        return _gathering_of(self) is not None

    def __iter__(self) -> Any:
        self._torchshim.copied_by = None
        gathering, transform = _gathering_of(self), _transform_of(self)
        open_runs = runs_as_given if gathering is None else runs_to_gather
        order = Order(index_sampler_of(self), open_runs, randomness_of(self))
        open_pass: Open = functools.partial(TorchPass, self, order)
        if gathering is not None:
            open_pass = functools.partial(NativePass, self, order, gathering)
        begun = self._torchshim.bookmark.begin(self, order, open_pass)
        if isinstance(begun, LoaderPass) and transform is None:
            return begun
        return WrappedPass(order, begun, transform)

    def state_dict(self) -> dict[str, Any]:
        """The place after the batches handed out so far, in values that JSON can hold."""
        _warn_if_copied(self._torchshim)
        return self._torchshim.bookmark.state_dict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass finish the saved one. It leaves the global generators as they are.

        Raises ValueError if the state is from a loader with other batches.
        """
        self._torchshim.bookmark.load_state_dict(self, state)
        _warn_if_copied(self._torchshim)

    def __getstate__(self) -> dict[str, Any]:
        """Our part is stored as a state, so that a pickle names none of our inner classes."""
        extras = self._torchshim
        state = extras.bookmark.loaded_state(self)
        return {**vars(self), "_iterator": None, "_torchshim": (extras.transform, state)}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        transform, state = attributes["_torchshim"]
        vars(self).update((k, v) for k, v in attributes.items() if k != "_torchshim")
        _add_extras(self, transform)
        if state is not None:
            self._torchshim.bookmark.load_state_dict(self, state)

    if not TYPE_CHECKING:  # or a type checker would take any attribute for one that exists

        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            if name not in rebuilding.PARTS or (extras := vars(self).get("_torchshim")) is None:
                return value
            if framework := rebuilding_framework():
                extras.copied_by = framework
                if name == "batch_sampler" and extras.bookmark.is_loaded:
                    _warn_if_copied(extras)
            if framework == "Accelerate" and self.batch_sampler is not None and self.native:
                return rebuilding.native_part(self, name, extras.cache, _transform_of(self))
            if name == "collate_fn" and (transform := _transform_of(self)) is not None:
                return rebuilding.Collation(value, transform)
            return value
