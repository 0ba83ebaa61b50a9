"""`Subset`, which `random_split` makes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from torchshim.data.adapters.layout import Guards, Layout, NotNative
from torchshim.data.indices import as_rows


def describe(dataset: Any, guards: Guards) -> Layout:
    indices = guards.attribute(dataset, "indices")
    layout = guards.layout_of(guards.attribute(dataset, "dataset"))
    is_sequence = isinstance(indices, (list, tuple, range, np.ndarray, torch.Tensor))
    if not is_sequence or getattr(indices, "ndim", 1) != 1 or as_rows(indices[:1]) is None:
        raise NotNative
    return layout._replace(picks=(indices, *layout.picks))
