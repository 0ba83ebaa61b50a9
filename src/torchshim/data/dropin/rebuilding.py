"""What a framework gets when it builds torch's own DataLoader from the parts of ours.

Accelerate keeps the dataset, the batch sampler and the collate_fn, so the native gather and the
transform travel in those.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator
from typing import Any

from torchshim.data.dropin.gathering import GatheringCache
from torchshim.data.dropin.known_samplers import known_runs
from torchshim.data.dropin.torch_iterators import can_do_without_workers
from torchshim.data.nesting import as_rows
from torchshim.data.python_dataset import Collate, examples_of
from torchshim.data.transforms import Transform, transformed

PARTS = frozenset(["dataset", "batch_sampler", "collate_fn", "num_workers", "prefetch_factor"])


class _StandIn:
    def __init__(self, original: Any, cache: GatheringCache) -> None:
        vars(self).update(_original=original, _cache=cache)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_original" not in vars(self):  # as while it is unpickled
            raise AttributeError(name)
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._original, name, value)

    def __len__(self) -> int:
        return len(self._original)


class _Dataset(_StandIn):
    def __getitem__(self, index: Any) -> Any:
        return self._original[index]

    def __getitems__(self, indices: Any) -> _Examples:
        return _Examples.of(self._original, self._cache, indices)


class _BatchSampler(_StandIn):
    """Only it learns of a new pass, when the dataset may have changed."""

    def __iter__(self) -> Iterator[Any]:
        self._cache.refreshed()
        runs = known_runs(self._original)
        return iter(self._original if runs is None else (b.tolist() for run in runs for b in run))


class _Examples(collections.UserList[Any]):
    """A batch's examples, which are read only if somebody looks at them."""

    source: tuple[Any, GatheringCache, Any] | None = None

    @classmethod
    def of(cls, dataset: Any, cache: GatheringCache, indices: Any) -> _Examples:
        examples = object.__new__(cls)
        examples.source = dataset, cache, indices
        return examples

    @functools.cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        assert self.source is not None
        return list(examples_of(self.source[0], self.source[2]))

    def gathered(self) -> list[Any]:
        """The batch in a list, which is empty if it cannot be gathered."""
        if self.source is None or "data" in vars(self):
            return []
        _, cache, indices = self.source
        gathering, rows = cache.latest(), as_rows(indices)
        if gathering is None or rows is None or not rows.size:
            return []
        return gathering.gather(rows.reshape(1, -1), pin_memory=False)


class Collation:
    """A `collate_fn` and then a transform."""

    def __init__(self, collate_fn: Collate, transform: Transform | None, gathers: bool) -> None:
        self.collate_fn, self.transform, self._gathers = collate_fn, transform, gathers

    def __call__(self, examples: Any) -> Any:
        gathered = examples.gathered() if self._gathers and type(examples) is _Examples else []
        batch = gathered[0] if gathered else self.collate_fn(examples)
        return batch if self.transform is None else transformed(batch, self.transform)


def native_part(parts: dict[str, Any], name: str) -> Any:
    """`parts` are the attributes of a loader that gathers natively with a batch sampler."""
    if name == "collate_fn":
        return Collation(parts[name], parts["transform"], gathers=True)
    if name in ("dataset", "batch_sampler"):
        return (_Dataset if name == "dataset" else _BatchSampler)(parts[name], parts["_cache"])
    if not can_do_without_workers(parts):
        return parts[name]
    return 0 if name == "num_workers" else None  # processes would only slow the gather down


def original_of(part: Any) -> Any:
    return part._original if isinstance(part, _StandIn) else part
