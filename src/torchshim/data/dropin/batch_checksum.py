"""A checksum of a sample of a batch's values, which is cheap enough to take of every batch."""

from __future__ import annotations

import contextlib
import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

_ITEMS = 16  # of each container
_NUMBERS = 256  # of each array
_DEPTH = 6


def _samples(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        if type(value) is torch.Tensor and value.is_cpu:
            numbers = value.detach().reshape(-1)[:: value.numel() // _NUMBERS + 1]
            yield repr(numbers.tolist()).encode()
    elif isinstance(value, np.ndarray) and value.dtype.kind != "O":
        yield value.flat[:: value.size // _NUMBERS + 1].tobytes()
    elif isinstance(value, (str, bytes, int, float, np.generic)):
        yield ascii(value).encode()
    elif depth:
        if isinstance(value, (Mapping, list, tuple)):
            items = value.values() if isinstance(value, Mapping) else value
        else:
            slots = (getattr(value, name, None) for name in getattr(value, "__slots__", ()))
            items = [*getattr(value, "__dict__", {}).values(), *slots]
        for item in itertools.islice(items, _ITEMS):
            # A batch may be anything, and torch's loader would hand it on.
            with contextlib.suppress(Exception):
                yield from _samples(item, depth - 1)


def batch_checksum(batch: Any) -> int:
    """Returns 0 if the batch holds no value that can be read."""
    return zlib.crc32(b"".join(_samples([batch], _DEPTH)))
