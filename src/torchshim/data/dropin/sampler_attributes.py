"""Saves and restores the attributes of a sampler that changes them but has no `state_dict`."""

from __future__ import annotations

import contextlib
import json
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from torchshim.data.dropin.sampler_chain import attributes_of

# Flags and attributes that start as None are left out. They tend to say that something else has
# been set up, which a restored sampler would then not do.
_KINDS = int, float, list, tuple, dict, np.ndarray, torch.Tensor

KEPT_ITERATOR = "iterator"  # stands for an attribute that cannot be saved, and is not valid JSON


def _encoded(value: Any) -> Any:
    """Encodes for JSON. Raises TypeError for anything but numbers, text and containers of those."""
    if type(value) in (int, float, bool, str, type(None)):
        return value
    if type(value) is list:
        return value if set(map(type, value)) <= {int} else list(map(_encoded, value))
    if type(value) in (tuple, dict):
        items = value.items() if isinstance(value, dict) else value
        return {type(value).__name__: list(map(_encoded, items))}
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf":
        return {
            type(value).__name__ if value.ndim else "number": [value.tolist(), value.dtype.name]
        }
    if type(value) is torch.Tensor and value.is_cpu and not value.requires_grad:
        return {"tensor": _encoded(value.numpy(force=True).copy())}
    raise TypeError(type(value))


def _decoded(item: dict[str, Any]) -> Any:
    ((kind, parts),) = item.items()
    if kind in ("tuple", "dict"):
        return tuple(parts) if kind == "tuple" else dict(parts)
    if kind == "tensor":
        return torch.as_tensor(parts)
    return np.array(*parts)[()] if kind == "number" else np.array(*parts)


def _looks_plain(value: Any, depth: int = 4) -> bool:
    """Judges a container by its first item, so that one full of datasets is never pickled."""
    if type(value) in (list, tuple, dict):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and _looks_plain(next(iter(items), 0), depth - 1)
    return type(value) in _KINDS or isinstance(value, (str, np.generic))


def _pickled(value: Any) -> bytes | None:
    with contextlib.suppress(Exception):
        return pickle.dumps(value) if _looks_plain(value) else None
    return None


class SamplerAttributes:
    """Tracks which of a sampler's attributes have changed since the loader was made."""

    def __init__(self, sampler: Any, dataset: Any) -> None:
        self.sampler = sampler
        # Objects that the sampler shares with the dataset are skipped, as they may be all the data.
        shared = set(map(id, [dataset, *attributes_of(dataset).values()]))
        self._originals = {
            name: original
            for name, value in attributes_of(sampler).items()
            if type(value) in _KINDS and name not in ("epoch", "_epoch")
            if (type(value) is int or id(value) not in shared) and (original := _pickled(value))
        }
        # A sampler with `set_epoch` may well make a new iterator there, after the save.
        held = {} if hasattr(sampler, "set_epoch") else attributes_of(sampler)
        self._iterators = {
            name: value
            for name, value in held.items()
            if type(value).__module__ in ("builtins", "itertools") and isinstance(value, Iterator)
        }

    def kept_iterators(self) -> dict[str, str]:
        """The iterators that the sampler has had since the loader was made."""
        attributes = attributes_of(self.sampler)
        kept = (name for name, each in self._iterators.items() if attributes.get(name) is each)
        return dict.fromkeys(kept, KEPT_ITERATOR)

    def changed(self) -> dict[str, str]:
        texts, attributes = {}, attributes_of(self.sampler)
        for name, original in self._originals.items():
            if name in attributes and _pickled(attributes[name]) != original:
                with contextlib.suppress(TypeError, RecursionError):
                    texts[name] = json.dumps(_encoded(attributes[name]))
        return texts

    def restore(self, changed: dict[str, str]) -> None:
        attributes = attributes_of(self.sampler)
        for name in self.changed().keys() - changed.keys():
            attributes[name] = pickle.loads(self._originals[name])
        for name, text in changed.items():
            attributes[name] = json.loads(text, object_hook=_decoded)
