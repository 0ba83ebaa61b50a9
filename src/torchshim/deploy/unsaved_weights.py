"""Finds the tensors of a folder's model that come out differently each time that it is loaded."""

from __future__ import annotations

import ctypes
import hashlib
import pathlib
from collections.abc import Iterator

import torch

from torchshim._common.trees import leaves
from torchshim.migrate.decompile.persistence import slots_of


def _tensors(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for name, (_, _, value) in slots_of(model).items():
        for path, leaf in leaves(value, name):
            if isinstance(leaf, torch.Tensor) and not torch.nn.parameter.is_lazy(leaf):
                yield path, leaf


def is_all_stored(model: torch.nn.Module, weights: pathlib.Path) -> bool:
    """Whether the file has a value under the name of each tensor. It reads no tensor's data."""
    try:
        stored = set(torch.load(weights, "cpu", weights_only=True, mmap=True))
    except Exception:  # an edited load() may keep its weights in any other way
        return False
    return all(name in stored for name, _ in _tensors(model))


def _digest(tensor: torch.Tensor) -> bytes:
    if tensor.is_meta or tensor.is_nested:
        return b""
    if tensor.is_quantized:
        tensor = tensor.int_repr()
    elif tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    dense = tensor.detach().cpu().contiguous()
    size = dense.nbytes if dense.data_ptr() else 0
    return hashlib.sha256((ctypes.c_char * size).from_address(dense.data_ptr())).digest()


def digests(model: torch.nn.Module) -> dict[str, bytes]:
    """A hash of each tensor, to compare two loads without holding both models in memory."""
    return {name: _digest(tensor) for name, tensor in _tensors(model)}
