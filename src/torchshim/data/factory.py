"""The short way to a loader: `make_data_loader`."""

from __future__ import annotations

import warnings
from typing import Any

from torchshim._common.argument_checks import flag
from torchshim.data.batch_iterator import Transform, checked_transform
from torchshim.data.loader import DistributedRandomTensorDataLoader
from torchshim.data.options import DataLoaderOptions
from torchshim.data.python_dataset import Collate, require_dataset
from torchshim.data.samplers import ElasticSampler
from torchshim.data.sources import Reading
from torchshim.data.tensor_dataset import TensorDataset, is_table


def _can_pin() -> bool:
    import torch

    if not torch.accelerator.is_available():
        warnings.warn("pin_memory has no effect, as there is no accelerator", stacklevel=3)
    return torch.accelerator.is_available()


def make_data_loader(
    dataset: Any,
    batch_size: int,
    *,
    shuffle: bool = True,
    seed: int = 0,
    workers: int = 0,
    drop_last: bool = False,
    remainder: str = "pad",
    with_mask: bool = False,
    pin_memory: bool = False,
    collate_fn: Collate | None = None,
    num_replicas: int | None = None,
    rank: int | None = None,
    weights: Any = None,
    transform: Transform | None = None,
) -> DistributedRandomTensorDataLoader:
    """A loader over an `ElasticSampler`, for a dataset or a table.

    The rank comes from `torch.distributed` as soon as that is running, and until then from RANK
    and WORLD_SIZE. `with_mask` adds a last bool column that is false on padding rows. With
    `weights`, one for each row, an epoch is `len(dataset)` draws with replacement. `transform` is
    applied to each batch as it is handed out.

    Workers are threads, not processes as in torch's DataLoader. They all use the one dataset
    object, so it must be thread-safe, and they share its random generators. If it holds an open
    file, they read it one at a time.
    """
    if is_table(dataset):
        dataset = TensorDataset.from_table(dataset)
    require_dataset(dataset)
    sampler = ElasticSampler(
        len(dataset),
        num_replicas,
        rank,
        seed=seed,
        shuffle=shuffle,
        remainder=remainder,
        weights=weights,
    )
    options = DataLoaderOptions(batch_size, workers, drop_last=drop_last)
    pins = flag("pin_memory", pin_memory) and _can_pin()
    reading = Reading(collate_fn, flag("with_mask", with_mask), pins)
    loader = object.__new__(DistributedRandomTensorDataLoader)
    loader._set_up(dataset, sampler, options, reading, checked_transform(transform))
    return loader
