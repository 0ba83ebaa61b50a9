"""Private copies of a dataset's memory, like those that torch's workers get from a fork."""

from __future__ import annotations

import bisect
import ctypes
import functools
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchshim._common.numpy_arrays import Array, array_at
from torchshim.data.views import address_of, span_of, strides_of

MAX_BYTES = 256 << 20
_ALIGNMENT = 64


class NoSnapshot(Exception):
    """The dataset cannot be copied. The message is a clause that says why."""


def _shared_spans() -> list[tuple[int, int]]:
    """The memory that a forked worker would share, such as shared tensors and mapped files."""
    found = re.findall(rb"^(\w+)-(\w+) ...s ", Path("/proc/self/maps").read_bytes(), re.MULTILINE)
    return [(int(low, 16), int(high, 16)) for low, high in found]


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


class DatasetSnapshot:
    """A copy of a dataset's memory, made by calling each reader's `copied(snapshot)` twice.

    The first call only records which memory is read. That lets views of one array share a copy, and
    finds a dataset too large before anything is copied.
    """

    def __init__(self) -> None:
        self.is_measuring = True
        self.list_bytes = 0  # the size that Python lists will have once copied into arrays
        self._spans: list[tuple[int, int]] = []
        self._copies: list[Array] = []
        self._sources: dict[tuple[int, bool], Any] = {}
        self.has_proofs = False

    @functools.cached_property
    def _shared(self) -> list[tuple[int, int]]:
        return _shared_spans()

    def is_shared(self, array: Any) -> bool:
        address = address_of(array)
        return any(low <= address < high for low, high in self._shared)

    def _needs_copy(self, array: Any) -> bool:
        is_tensor = isinstance(array, torch.Tensor)
        is_plain = not is_tensor or (array.is_cpu and not (array.is_conj() or array.is_neg()))
        return is_plain and 0 not in array.shape and not self.is_shared(array)

    def of(self, source: Any) -> Any:
        """Returns `source.copied(self)`, cached because several programs may share a source."""
        key = id(source), self.is_measuring
        if key not in self._sources:
            self._sources[key] = source.copied(self)
        return self._sources[key]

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
        """Makes the copy, reusing `spares`: memory from this dataset's earlier snapshots."""
        self.require_small()
        for low, high in self._spans:
            lease = _Lease(high - low + _ALIGNMENT, spares)
            start = address_of(lease.memory) + (low - address_of(lease.memory)) % _ALIGNMENT
            ctypes.memmove(start, low, high - low)
            self._copies.append(array_at(start, "|u1", [high - low], [1], lease))
        spares.clear()
        self.is_measuring = False

    def is_current(self) -> bool:
        """Whether the arrays still have the values that were copied."""
        spans = (array_at(low, "|u1", [high - low], [1], None) for low, high in self._spans)
        return all(map(np.array_equal, spans, self._copies))

    def array(self, array: Any) -> Any:
        if not self._needs_copy(array):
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
