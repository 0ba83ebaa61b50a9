"""Which adapter reads which dataset, and the plan that they make of a whole one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data

from torchshim._checks import overrides
from torchshim._torch import collates_tensors_as_usual
from torchshim.data.adapters import arrays, concat, stack, subset, tensor_datasets
from torchshim.data.adapters.layout import Guards, Layout, NotNative, Structure, with_routes
from torchshim.data.columns import NativeColumns
from torchshim.data.python_dataset import ROW_READERS
from torchshim.data.tensor_dataset import TensorDataset, is_frame

Adapter = Callable[[Any, Guards], Layout]

_ADAPTERS: dict[type, Adapter] = {
    torch.Tensor: arrays.describe_tensor,
    np.ndarray: arrays.describe_array,
    TensorDataset: tensor_datasets.describe_ours,
    data.TensorDataset: tensor_datasets.describe_torchs,
    data.Subset: subset.describe,
    data.ConcatDataset: concat.describe,
    data.StackDataset: stack.describe,
}


def _adapter_for(dataset: object) -> Adapter | None:
    """The adapter of a known class, unless a subclass has changed how rows are read."""
    base = next((base for base in _ADAPTERS if isinstance(dataset, base)), None)
    if base is None or isinstance(dataset, data.IterableDataset):
        return None
    is_changed = overrides(dataset, base, *ROW_READERS) and type(dataset) is not np.memmap
    is_changed |= "__getitems__" in getattr(dataset, "__dict__", ())
    return None if is_changed else _ADAPTERS[base]


def _describe(dataset: Any, guards: Guards) -> Layout:
    if is_frame(dataset):
        raise TypeError(
            f"a {type(dataset).__name__} gives columns, not rows: wrap it in "
            f"torchshim.TensorDataset.from_table before splitting or joining it"
        )
    adapter = _adapter_for(dataset)
    guards.at_each_pass.append(lambda: _adapter_for(dataset) is adapter)
    if adapter is None:
        raise NotNative
    return adapter(dataset, guards)


def _built(structure: Structure, tensors: Sequence[Any]) -> Any:
    if isinstance(structure, int):
        return tensors[structure]
    if isinstance(structure, list):
        return [_built(field, tensors) for field in structure]
    return {name: _built(field, tensors) for name, field in structure.items()}


def _builder(structure: Structure) -> Callable[[Sequence[Any]], Any]:
    """The two flat cases would otherwise take longer than gathering a small batch."""
    if isinstance(structure, list) and structure == list(range(len(structure))):
        return list
    if isinstance(structure, dict) and list(structure.values()) == list(range(len(structure))):
        return lambda tensors: dict(zip(structure, tensors, strict=True))
    return functools.partial(_built, structure)


class Plan:
    """How to gather a dataset for as long as its guards hold. Without columns, it is not native.

    `has_routes` makes the columns independent of Python objects, for threads without the GIL.
    """

    def __init__(self, dataset: Any, has_routes: bool) -> None:
        self.guards = guards = Guards(_describe)
        is_usual = collates_tensors_as_usual()
        guards.at_each_pass.append(lambda: collates_tensors_as_usual() == is_usual)
        try:
            layout = guards.layout_of(dataset) if is_usual else Layout([], [], 0)
            self.layout = with_routes(layout, guards) if has_routes else layout
        except NotNative:
            self.layout = Layout([], [], 0)
        self.build = _builder(self.layout.structure)  # from one tensor for each column to a batch

    def to_native(self, fix_sizes: bool) -> NativeColumns:
        return NativeColumns(self.layout.columns, self.layout.rows, fix_sizes)
