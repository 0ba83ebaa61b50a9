"""torch's `TensorDataset`, and ours."""

from __future__ import annotations

from typing import Any

from torchshim.data.adapters.layout import Guards, Layout, side_by_side
from torchshim.tensor import Tensor


def describe_torchs(dataset: Any, guards: Guards) -> Layout:
    return side_by_side(guards.items(dataset, "tensors"), None, guards)


def describe_ours(dataset: Any, guards: Guards) -> Layout:
    dataset._require_open()
    columns = guards.attribute(dataset, "_columns")  # closing the dataset replaces them
    arrays = [each.torch().detach() if isinstance(each, Tensor) else each for each in columns]
    return side_by_side(arrays, dataset._names, guards)
