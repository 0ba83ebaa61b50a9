"""`Subset`, which `random_split` makes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from torchshim.data.adapters.planner import Planner
from torchshim.data.indices import as_rows, index_example, type_of_index
from torchshim.data.layout import Layout
from torchshim.data.refusal import NotNative


def describe(dataset: Any, planner: Planner) -> Layout:
    indices = planner.attribute(dataset, "indices")
    is_sequence = isinstance(indices, (list, tuple, range, np.ndarray, torch.Tensor))
    if not is_sequence or getattr(indices, "ndim", 1) != 1 or as_rows(indices[:1]) is None:
        raise NotNative("the indices of a Subset are not row numbers", "Give it a list of ints.")
    index = index_example(type_of_index(indices[0])) if len(indices) else None
    layout = planner.layout_of(planner.attribute(dataset, "dataset"), index)
    return layout._replace(picks=(indices, *layout.picks))
