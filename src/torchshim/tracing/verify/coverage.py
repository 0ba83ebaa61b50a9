"""Which of the things to vary `verify` was really able to check."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torchshim._text import one_line
from torchshim._trees import leaves
from torchshim.tracing.compare import difference
from torchshim.tracing.example import Arguments

_MAX_ERROR_LENGTH = 150


def _has_substance(leaf: Any) -> bool:
    """Two results that are empty or all NaN agree whatever computed them."""
    if not isinstance(leaf, torch.Tensor):
        return leaf is not None
    if leaf.layout != torch.strided or not leaf.is_floating_point():
        return leaf.numel() > 0
    return not leaf.isnan().all()


class Coverage:
    def __init__(self, example: Arguments) -> None:
        self._example = example.fresh().arrays()
        self._checked: set[str] = set()
        self._obstacles: dict[str, str] = {}

    def note_rejected(self, aspect: str, error: Exception) -> None:
        cause = one_line(f"{type(error).__name__}: {error}")[:_MAX_ERROR_LENGTH]
        self._obstacles[aspect] = f"the original rejected the inputs that were tried ({cause})"

    def note_accepted(self, aspect: str, arguments: Arguments, result: Any) -> None:
        if aspect in self._checked or difference(self._example, arguments.arrays()) is None:
            return
        if any(_has_substance(leaf) for _, leaf in leaves(result)):
            self._checked.add(aspect)
        else:
            self._obstacles.setdefault(aspect, "the original's results were empty or all NaN")

    def gaps(self, vary: Sequence[str]) -> dict[str, str]:
        """A sentence for each thing to vary on which the trace was never compared."""
        usual = "none could be made from the example" if self._example else "no input is a tensor"
        return {
            aspect: f"no other {aspect} were checked: {self._obstacles.get(aspect, usual)}"
            for aspect in vary
            if aspect not in self._checked
        }

    def is_inconclusive(self, vary: Sequence[str]) -> bool:
        """Many models take only one size, dtype or rank, but none takes only one value."""
        gaps = self.gaps(vary)
        return bool(self._example and gaps) and ("values" in gaps or not self._checked)
