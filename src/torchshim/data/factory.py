"""The short way to a loader: `make_data_loader`."""

from __future__ import annotations

import os
import sys
import warnings
from typing import Any

from torchshim._checks import flag
from torchshim.data.loader import DistributedRandomTensorDataLoader
from torchshim.data.options import DataLoaderOptions
from torchshim.data.python_dataset import Collate, require_dataset
from torchshim.data.samplers import ElasticSampler


def _from_environment(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"the environment variable {name} must be a whole number, not {text!r}")
    return int(text) if text else default


def _job_layout(num_replicas: int | None, rank: int | None) -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    running = (
        distributed
        if distributed and distributed.is_available() and distributed.is_initialized()
        else None
    )
    if num_replicas is None:
        num_replicas = running.get_world_size() if running else _from_environment("WORLD_SIZE", 1)
    if rank is not None or num_replicas == 1:
        return num_replicas, 0 if rank is None else rank
    if running:
        return num_replicas, running.get_rank()
    if not os.environ.get("RANK", "").strip():
        message = "no rank was given, and there is neither a process group nor RANK: using rank 0"
        warnings.warn(message, stacklevel=3)
    return num_replicas, _from_environment("RANK", 0)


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
) -> DistributedRandomTensorDataLoader:
    """A loader over an `ElasticSampler`.

    The rank comes from `torch.distributed` if that is running, or else from RANK and WORLD_SIZE.
    `with_mask` adds a last bool column that is false on padding rows.
    """
    require_dataset(dataset)
    layout = _job_layout(num_replicas, rank)
    sampler = ElasticSampler(len(dataset), *layout, seed=seed, shuffle=shuffle, remainder=remainder)
    options = DataLoaderOptions(batch_size, workers, drop_last=drop_last)
    extras = flag("with_mask", with_mask), flag("pin_memory", pin_memory) and _can_pin()
    loader = object.__new__(DistributedRandomTensorDataLoader)
    loader._set_up(dataset, sampler, options, collate_fn, *extras)
    return loader
