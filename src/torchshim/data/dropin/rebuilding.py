"""What a framework gets when it builds torch's own DataLoader from the parts of ours.

Accelerate keeps the dataset, the batch sampler and the collate_fn, so the native gather and the
transform travel in those.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from torchshim._workarounds.frameworks import collate_fn_of_caller
from torchshim.data.dropin.gathering import GatheringCache
from torchshim.data.dropin.known_samplers import known_runs
from torchshim.data.dropin.order import as_run
from torchshim.data.dropin.torch_iterators import can_do_without_workers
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

    def __getitems__(self, indices: Any) -> Any:
        """A finished batch for our `Collation`, and the examples for anybody else."""
        collation = collate_fn_of_caller()
        if type(collation) is Collation and collation.collate_fn is default_collate:
            gathering, run = self._cache.latest(), as_run(indices)
            if gathering is not None and (batches := gathering.gather(run, pin_memory=False)):
                return _Gathered(batches[0])
        return examples_of(self._original, indices)


class _BatchSampler(_StandIn):
    """Only it learns of a new pass, when the dataset may have changed."""

    def __iter__(self) -> Iterator[Any]:
        self._cache.refreshed()
        runs = known_runs(self._original)
        return iter(self._original if runs is None else (b.tolist() for run in runs for b in run))


class _Gathered(NamedTuple):
    batch: Any


class Collation:
    """A `collate_fn` and then a transform."""

    def __init__(self, collate_fn: Collate, transform: Transform | None) -> None:
        self.collate_fn, self.transform = collate_fn, transform

    def __call__(self, examples: Any) -> Any:
        batch = examples.batch if type(examples) is _Gathered else self.collate_fn(examples)
        return batch if self.transform is None else transformed(batch, self.transform)


def native_part(parts: dict[str, Any], name: str) -> Any:
    """`parts` are the attributes of a loader that gathers natively with a batch sampler."""
    if name == "collate_fn":
        return Collation(parts[name], parts["transform"])
    if name in ("dataset", "batch_sampler"):
        return (_Dataset if name == "dataset" else _BatchSampler)(parts[name], parts["_cache"])
    if not can_do_without_workers(parts):
        return parts[name]
    return 0 if name == "num_workers" else None  # processes would only slow the gather down


def original_of(part: Any) -> Any:
    return part._original if isinstance(part, _StandIn) else part
