"""Keeps frameworks from sharding a torchshim sampler that is sharded already."""

from __future__ import annotations

import functools

from torch.utils.data import DistributedSampler

from torchshim.data.frameworks.accelerate import watch_accelerate


@functools.cache
def _subclass_of(cls: type) -> type:
    return type(cls.__name__, (cls, DistributedSampler), {"__module__": cls.__module__})


def as_distributed_sampler(cls: type) -> type:
    """A subclass that is also a `DistributedSampler`, which Lightning and Fabric leave alone.

    Accelerate shards every sampler, but checks its class first, so it is wrapped here in time to
    refuse that.
    """
    watch_accelerate()
    return _subclass_of(cls)
