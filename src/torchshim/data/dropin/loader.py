"""`DataLoader`: torch's class, with the native gather behind it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from torch.utils import data

from torchshim._workarounds.frameworks import is_read_by_accelerate
from torchshim.data.dropin import rebuilding
from torchshim.data.dropin.bookmark import Bookmark, randomness_of
from torchshim.data.dropin.elastic_bookmark import ElasticBookmark, our_sampler_of
from torchshim.data.dropin.gathering import Gathering, GatheringCache
from torchshim.data.dropin.known_samplers import is_stock_batching
from torchshim.data.dropin.order import Order, runs_as_given, runs_to_gather
from torchshim.data.dropin.passes import LoaderPass, NativePass, Open, TorchPass, WrappedPass
from torchshim.data.dropin.torch_iterators import has_own_iterator, index_sampler_of
from torchshim.data.tensor_dataset import TensorDataset, is_frame, is_table
from torchshim.data.transforms import Transform, checked_transform

T_co = TypeVar("T_co", covariant=True)


class DataLoader(data.DataLoader[T_co]):
    """torch's DataLoader, with the same arguments and from the same seed the same batches.

    Batches of tensors in memory are gathered in C++, on the calling thread: see `native`. Any other
    dataset runs on torch's own machinery, worker processes included. `transform` is applied to
    each batch as it is handed out.
    """

    transform: Transform | None
    _cache: GatheringCache
    _bookmark: Bookmark | ElasticBookmark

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
        # To a sampler of the user's, a dict may be a dataset with names for indices.
        if is_frame(dataset) or (sampler is batch_sampler is None and is_table(dataset)):
            dataset = TensorDataset.from_table(dataset)
        is_ours = isinstance(collate_fn, rebuilding.Collation)
        if is_ours and transform in (None, collate_fn.transform):
            collate_fn, transform = collate_fn.collate_fn, collate_fn.transform
        super().__init__(
            rebuilding.original_of(dataset),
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
        self.transform = checked_transform(transform)
        ours = our_sampler_of(self)
        bookmark = Bookmark() if ours is None else ElasticBookmark(ours)
        vars(self).update(_cache=GatheringCache(self.dataset), _bookmark=bookmark)
        vars(self)["native"] = self.native  # Fabric's wrapper shows only what is stored here

    def _gathering(self) -> Gathering | None:
        collate_fn = vars(self)["collate_fn"]
        if self.batch_sampler is not None:
            is_default = collate_fn is data.default_collate
        else:  # a BatchSampler as the sampler has each list of indices go to the dataset whole
            is_default = collate_fn is data.default_convert and is_stock_batching(self.sampler)
        return self._cache.refreshed() if is_default and not has_own_iterator(self) else None

    @property
    def native(self) -> bool:
        """Whether whole batches are gathered in C++, in which case no worker is started."""
        return self._gathering() is not None

    def __iter__(self) -> Any:
        gathering = self._gathering()
        open_runs = runs_as_given if gathering is None else runs_to_gather
        order = Order(index_sampler_of(self), open_runs, randomness_of(self))
        open_pass: Open = functools.partial(TorchPass, self, order)
        if gathering is not None:
            open_pass = functools.partial(NativePass, self, order, gathering)
        begun = self._bookmark.begin(self, order, open_pass)
        if isinstance(begun, LoaderPass) and self.transform is None:
            return begun
        return WrappedPass(order, begun, self.transform)

    def state_dict(self) -> dict[str, Any]:
        """The place after the batches handed out so far, in values that JSON can hold."""
        return self._bookmark.state_dict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass finish the saved one. It leaves the global generators as they are.

        Raises ValueError if the state is from a loader with other batches.
        """
        self._bookmark.load_state_dict(self, state)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None}

    def __copy__(self) -> DataLoader[T_co]:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(self.__getstate__(), _bookmark=copy.copy(self._bookmark))
        return duplicate

    if not TYPE_CHECKING:  # or a type checker would take any attribute for one that exists

        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            if name not in rebuilding.PARTS or "_cache" not in (parts := vars(self)):
                return value
            if is_read_by_accelerate() and self.batch_sampler is not None and self.native:
                return rebuilding.native_part(parts, name)
            if name == "collate_fn" and self.transform is not None:
                return rebuilding.Collation(value, self.transform)
            return value
