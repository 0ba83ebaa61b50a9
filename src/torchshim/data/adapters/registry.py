"""Picks the adapter for each dataset, and builds the `Plan` for reading a whole one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils import data

from torchshim._common.argument_checks import overrides
from torchshim.data.adapters import arrays, concat, stack, subset, tensor_datasets
from torchshim.data.adapters.planner import Planner
from torchshim.data.adapters.routes import with_routes
from torchshim.data.layout import Layout
from torchshim.data.layout_reader import LayoutReader
from torchshim.data.python_dataset import ROW_READERS
from torchshim.data.refusal import NotNative
from torchshim.data.tensor_dataset import TensorDataset, is_frame
from torchshim.data.torch_internals import collates_tensors_as_usual
from torchshim.data.translation import collators, translate

Adapter = Callable[[Any, Planner], Layout]

_ADAPTERS: dict[type, Adapter] = {
    torch.Tensor: arrays.describe_tensor,
    np.ndarray: arrays.describe_array,
    TensorDataset: tensor_datasets.describe_ours,
    data.TensorDataset: tensor_datasets.describe_torchs,
    data.Subset: subset.describe,
    data.ConcatDataset: concat.describe,
    data.StackDataset: stack.describe,
}
_FOR_ANY_COLLATOR = subset.describe, concat.describe


def _translated(dataset: Any, planner: Planner) -> Layout:
    if planner.collate_fn is data.default_convert:
        raise NotNative("the dataset gets whole lists of indices", "Set batch_size instead.")
    planner.note_translation()
    return translate.translate(
        dataset, planner, planner.index, planner.collate_fn, planner.makes_trials
    )


def _adapter_for(dataset: object, collate_fn: Any) -> Adapter:
    """The adapter of a known class, unless a subclass has changed how rows are read."""
    base = next((base for base in _ADAPTERS if isinstance(dataset, base)), None)
    if base is None or isinstance(dataset, data.IterableDataset):
        return _translated
    is_changed = overrides(dataset, base, *ROW_READERS) and type(dataset) is not np.memmap
    is_changed |= "__getitems__" in getattr(dataset, "__dict__", ())
    is_usable = collate_fn is data.default_collate or collate_fn is data.default_convert
    is_usable |= _ADAPTERS[base] in _FOR_ANY_COLLATOR
    return _ADAPTERS[base] if is_usable and not is_changed else _translated


def _describe(dataset: Any, planner: Planner) -> Layout:
    if is_frame(dataset):
        raise TypeError(
            f"a {type(dataset).__name__} gives columns, not rows: wrap it in "
            f"torchshim.TensorDataset.from_table before splitting or joining it"
        )
    collate_fn = planner.collate_fn
    adapter = _adapter_for(dataset, collate_fn)
    planner.at_each_pass.append(lambda: _adapter_for(dataset, collate_fn) is adapter)
    return adapter(dataset, planner)


class Plan:
    """How to read a dataset for as long as its guards hold. Without a reader, it is not native.

    `is_stock` means that the dataset has no code of its own, only arrays inside torch's or
    torchshim's dataset classes. Its batches then never depend on a random generator.
    """

    def __init__(
        self, dataset: Any, collate_fn: Any, index: Any = 0, makes_trials: bool = True
    ) -> None:
        self.guards = planner = Planner(_describe, index, collate_fn, makes_trials)
        self.reader: LayoutReader | None = None
        self.refusal: NotNative | None = None
        self.why_no_snapshot: str | None = None  # set once a snapshot has failed
        is_usual = collates_tensors_as_usual()
        planner.at_each_pass.append(lambda: collates_tensors_as_usual() == is_usual)
        try:
            if collate_fn is not data.default_convert:
                collators.require_known(collate_fn)
            if not is_usual:
                raise NotNative("default_collate_fn_map has been changed", "Use a transform.")
            self.reader = LayoutReader(planner.layout_of(dataset))
        except NotNative as refusal:
            # Drops the traceback.
            self.refusal = NotNative(refusal.cause, refusal.advice, refusal.line)
        self.is_stock = self.reader is not None and not planner.translated

    def for_threads(self) -> Layout | None:
        """A layout that C++ threads can read without the GIL, or None if there is none."""
        if self.reader is None or not self.is_stock:
            return None
        try:
            return with_routes(self.reader.layout, self.guards)
        except NotNative:
            return None
