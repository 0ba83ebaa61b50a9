"""Keeping a framework from dividing among the ranks what one of our samplers has divided."""

from __future__ import annotations

import functools

from torch.utils.data import DistributedSampler

from torchshim.data.frameworks.accelerate import watch_accelerate


@functools.cache
def _subclass_of(cls: type) -> type:
    return type(cls.__name__, (cls, DistributedSampler), {"__module__": cls.__module__})


def as_distributed_sampler(cls: type) -> type:
    """Lightning and Fabric leave a sampler of this class alone.

    Accelerate shards every sampler, but it asks for the class before it does so.
    """
    watch_accelerate()
    return _subclass_of(cls)
