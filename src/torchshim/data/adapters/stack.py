"""`StackDataset`."""

from __future__ import annotations

from typing import Any

from torchshim.data.adapters.planner import Planner
from torchshim.data.adapters.routes import side_by_side
from torchshim.data.layout import Layout
from torchshim.data.refusal import NotNative


def describe(dataset: Any, planner: Planner) -> Layout:
    fields = planner.members(dataset, "datasets")
    if isinstance(fields, dict):
        layout = side_by_side(list(fields.values()), list(fields), planner)
    else:
        layout = side_by_side(fields, None, planner)
    if layout.rows != len(dataset):
        raise NotNative(
            "a dataset has changed its length since it was stacked", "Stack them again."
        )
    return layout
