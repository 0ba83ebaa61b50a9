"""How `make_data_loader` reads a dataset: in C++ where it can, and otherwise through Python."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torchshim._common.argument_checks import overrides
from torchshim._common.torch_internals import torch_wrapper
from torchshim._native.library import lib, take
from torchshim.data.columns import NativeColumns
from torchshim.data.options import DataLoaderOptions
from torchshim.data.python_dataset import ROW_READERS, Collate, PythonDataset
from torchshim.data.tensor_dataset import TensorDataset
from torchshim.tensor import Tensor, Wrapper, as_tensor

Build = Callable[[Sequence[Any]], Any]


class Reading(NamedTuple):
    collate_fn: Collate | None = None
    with_mask: bool = False
    pin_memory: bool = False


class Source(NamedTuple):
    dataset: Any
    native: TensorDataset | NativeColumns | PythonDataset
    wrap: Wrapper = as_tensor
    build: Build | None = None  # builds a batch from the tensors that C++ returns
    is_current: Callable[[], bool] = lambda: True


def _with_mask(build: Build, tensors: Sequence[Any]) -> Any:
    batch, mask = build(tensors[:-1]), tensors[-1]
    return (*batch, mask) if isinstance(batch, (tuple, list)) else (batch, mask)


def _of_columns(dataset: TensorDataset, with_mask: bool) -> Source:
    wrappers, names = dataset._wrappers(with_mask), dataset._names
    build: Build | None = None
    if names is not None:
        build = lambda parts: dict(zip(names, parts, strict=True))  # noqa: E731
        build = functools.partial(_with_mask, build) if with_mask else build
    if len(set(wrappers)) == 1:
        return Source(dataset, dataset, wrappers[0], build)

    def build_mixed(tensors: Sequence[Tensor]) -> Any:
        pairs = zip(tensors, wrappers, strict=True)
        parts = tuple(take(lib.ts_tensor_get(tensor._ptr), wrap) for tensor, wrap in pairs)
        return parts if build is None else build(parts)

    return Source(dataset, dataset, as_tensor, build_mixed)


def source_for(dataset: Any, reading: Reading, options: DataLoaderOptions) -> Source:
    if isinstance(dataset, TensorDataset) and not overrides(dataset, TensorDataset, *ROW_READERS):
        if reading.collate_fn is not None:
            raise ValueError("a TensorDataset does its own batching, so it takes no collate_fn")
        return _of_columns(TensorDataset.cast(dataset), reading.with_mask)
    if reading.collate_fn is not None and "torch" not in sys.modules:
        return Source(dataset, PythonDataset(dataset, *reading, options.enforce_ordering))
    from torch.utils.data import default_collate

    from torchshim.data.gathering import Gathering
    from torchshim.data.layout import builder_of

    gathering = Gathering(
        dataset, default_collate if reading.collate_fn is None else reading.collate_fn
    )
    plan = gathering.plan()
    if (layout := plan.for_threads()) is None:
        # A dataset with code of its own is read through Python. If it is native, its guards are
        # checked there before each batch.
        gather = gathering.gather_indices if plan.reader else None
        return Source(dataset, PythonDataset(dataset, *reading, options.enforce_ordering, gather))
    build = builder_of(layout.structure)
    build = functools.partial(_with_mask, build) if reading.with_mask else build
    native = NativeColumns(layout.columns, layout.rows, fix_sizes=options.workers > 0)
    return Source(dataset, native, torch_wrapper(), build, plan.guards.hold_for_a_new_pass)
