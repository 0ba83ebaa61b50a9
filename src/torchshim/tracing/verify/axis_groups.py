"""Which axes of the inputs may be one dimension, such as the batch, and so change together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

_MAX_GROUPS = 16


class Axis(NamedTuple):
    tensor: int  # the position of its tensor among the inputs
    dim: int
    length: int


Group = frozenset[Axis]


def _splits_companions(group: Group, tensors: Sequence[torch.Tensor]) -> bool:
    """Integer tensors of one shape, such as token ids and their mask, must keep one shape."""
    shapes = {i: tensor.shape for i, tensor in enumerate(tensors) if not tensor.is_floating_point()}
    for axis in group:
        companions = (i for i, shape in shapes.items() if shape == shapes.get(axis.tensor))
        if any(Axis(i, axis.dim, axis.length) not in group for i in companions):
            return True
    return False


def axis_groups(tensors: Sequence[torch.Tensor]) -> list[Group]:
    """The groups of axes to resize together, with the most plausible groups first.

    Two axes may have the same length by chance, so each axis is also a group by itself.
    """
    axes = [
        Axis(position, dim, length)
        for position, tensor in enumerate(tensors)
        for dim, length in enumerate(tensor.shape)
    ]
    same_place = [[b for b in axes if (b.dim, b.length) == (a.dim, a.length)] for a in axes]
    same_length = [[b for b in axes if b.length == a.length] for a in axes]
    alone = [[axis] for axis in axes]
    distinct = dict.fromkeys(map(frozenset, same_place + same_length + alone))
    return [group for group in distinct if not _splits_companions(group, tensors)][:_MAX_GROUPS]
