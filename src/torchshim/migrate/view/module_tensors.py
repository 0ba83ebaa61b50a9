"""Copies a Module while replacing its tensors. A torch view is copied and pickled this way."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from torchshim.jit.module import Module

Tensors = Mapping[str, torch.Tensor]
"""By dotted name. Tied weights are one tensor under several names."""


def as_leaves(tensors: Tensors) -> Tensors:
    """Detaches each tensor that is inside an autograd graph, since torch refuses to copy those."""
    detached = {
        id(tensor): tensor.detach().requires_grad_()
        for tensor in tensors.values()
        if not tensor.is_leaf
    }
    return {name: detached.get(id(tensor), tensor) for name, tensor in tensors.items()}


def without_tensors(module: Module, tensors: Tensors) -> Module:
    """A copy with an empty tensor in the place of each of these, which is small to store."""
    return module.copy((tensor, torch.empty(0, device="cpu")) for tensor in tensors.values())


def with_tensors(module: Module, tensors: Tensors) -> Module:
    """A copy that holds the given tensors themselves under their names."""
    return module.copy((module[name], tensor) for name, tensor in tensors.items())
