"""torch's `TensorDataset`, and ours."""

from __future__ import annotations

from typing import Any

from torchshim.data.adapters.planner import Planner
from torchshim.data.adapters.routes import side_by_side
from torchshim.data.layout import Layout
from torchshim.tensor import Tensor


def describe_torchs(dataset: Any, planner: Planner) -> Layout:
    return side_by_side(planner.members(dataset, "tensors"), None, planner)


def describe_ours(dataset: Any, planner: Planner) -> Layout:
    dataset._require_open()
    columns = planner.attribute(dataset, "_columns")  # closing the dataset replaces them
    arrays = [each.torch().detach() if isinstance(each, Tensor) else each for each in columns]
    return side_by_side(arrays, dataset._names, planner)
