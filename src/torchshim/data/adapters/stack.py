"""`StackDataset`."""

from __future__ import annotations

from typing import Any

from torchshim.data.adapters.layout import Guards, Layout, NotNative, side_by_side


def describe(dataset: Any, guards: Guards) -> Layout:
    fields = guards.items(dataset, "datasets")
    if isinstance(fields, dict):
        layout = side_by_side(list(fields.values()), list(fields), guards)
    else:
        layout = side_by_side(fields, None, guards)
    if layout.rows != len(dataset):
        raise NotNative
    return layout
