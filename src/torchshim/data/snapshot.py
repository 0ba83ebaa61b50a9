"""Private copies of a dataset's memory, like those that torch's workers get from a fork."""

from __future__ import annotations

import bisect
import ctypes
import mmap
from typing import Any

import numpy as np
import torch

from torchshim._arrays import Array, array_at, owner_of
from torchshim.data.views import address_of, span_of, strides_of

MAX_BYTES = 256 << 20
_ALIGNMENT = 64


class NoSnapshot(Exception):
    """Its message is a clause that says why."""


def _needs_copy(array: Any) -> bool:
    """A forked worker too would see what is written to shared memory or to a mapped file."""
    if isinstance(array, torch.Tensor):
        is_plain = array.is_cpu and not (array.is_conj() or array.is_neg())
        return is_plain and array.numel() > 0 and not array.is_shared()
    owner = array
    while isinstance(owner, np.ndarray) and getattr(owner, "mode", None) != "c":
        owner = owner_of(owner)
    return array.size > 0 and not isinstance(owner, mmap.mmap)


class _Lease:
    """Gives memory back for the next snapshot once no array refers to it.

    Touching fresh memory can take twenty times as long as copying into it.
    """

    def __init__(self, size: int, spares: list[Array]) -> None:
        fitting = [place for place, each in enumerate(spares) if len(each) == size]
        self.memory = spares.pop(fitting[0]) if fitting else np.empty(size, np.uint8)
        self._spares = spares

    def __del__(self) -> None:
        self._spares.append(self.memory)


class Snapshot:
    """What reads a dataset has a method `copied(snapshot)`, which is called twice.

    The first call only measures. So views of one array share a copy, and a dataset that is too
    large costs nothing.
    """

    def __init__(self) -> None:
        self.is_measuring = True
        self.list_bytes = 0  # that the numbers in Python lists take as arrays
        self._spans: list[tuple[int, int]] = []
        self._copies: list[Array] = []

    def _size(self) -> int:
        merged: list[tuple[int, int]] = []
        for low, high in sorted(self._spans):
            if merged and low <= merged[-1][1]:
                low, high = merged[-1][0], max(high, merged.pop()[1])
            merged.append((low, high))
        self._spans = merged
        return self.list_bytes + sum(high - low for low, high in merged)

    def require_small(self) -> None:
        if self._size() > MAX_BYTES:
            raise NoSnapshot(f"the dataset holds over {MAX_BYTES >> 20} MiB, too much to copy")

    def take(self, spares: list[Array]) -> None:
        """`spares` is the memory that the same dataset's earlier snapshots no longer need."""
        self.require_small()
        for low, high in self._spans:
            lease = _Lease(high - low + _ALIGNMENT, spares)
            start = address_of(lease.memory) + (low - address_of(lease.memory)) % _ALIGNMENT
            ctypes.memmove(start, low, high - low)
            self._copies.append(array_at(start, "|u1", [high - low], [1], lease))
        spares.clear()
        self.is_measuring = False

    def leave_in_place(self) -> None:
        self._spans, self.is_measuring = [], False

    def array(self, array: Any) -> Any:
        if not (_needs_copy(array) and (self.is_measuring or self._spans)):
            return array
        low, high = span_of(array)
        if self.is_measuring:
            self._spans.append((low, high))
            return array
        number = bisect.bisect_right(self._spans, low, key=lambda span: span[0]) - 1
        copy = self._copies[number][low - self._spans[number][0] :][: high - low]
        if isinstance(array, torch.Tensor):
            return torch.frombuffer(copy, dtype=array.dtype).as_strided(array.shape, array.stride())
        first = address_of(copy) + address_of(array) - low
        return array_at(first, array.dtype.str, array.shape, strides_of(array), copy)
