"""Keeps track of which kinds of input `verify` was able to check."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torchshim._common.text import one_line
from torchshim._common.trees import leaves
from torchshim.tracing.agreement import difference
from torchshim.tracing.arguments import Arguments
from torchshim.tracing.verify.other_inputs import can_vary

_MAX_ERROR_LENGTH = 150
_BLANK = "had no values, or was all NaN"


def _has_substance(leaf: Any) -> bool:
    """Whether it is worth comparing. Results that are empty or all NaN always agree."""
    if not isinstance(leaf, torch.Tensor):
        return True
    if leaf.is_meta:
        return False
    if can_vary(leaf) and (leaf.is_floating_point() or leaf.is_complex()):
        return not leaf.isnan().all()
    return leaf.numel() > 0


class Coverage:
    def __init__(self, example: Arguments) -> None:
        self._example = example.fresh().arrays()
        self._checked: set[str] = set()
        self._obstacles: dict[str, str] = {}
        self._had_substance: dict[str, bool] = {}  # for each part of the output, in any run

    def note_rejected(self, aspect: str, error: Exception) -> None:
        cause = one_line(f"{type(error).__name__}: {error}")[:_MAX_ERROR_LENGTH]
        self._obstacles[aspect] = f"the original rejected the inputs that were tried ({cause})"

    def note_result(self, result: Any) -> bool:
        """Records a result of the original, and returns whether it holds anything to compare."""
        parts = {path: _has_substance(leaf) for path, leaf in leaves(result) if leaf is not None}
        for path, has_substance in parts.items():
            self._had_substance[path] = has_substance or self._had_substance.get(path, False)
        return any(parts.values())

    def note_accepted(self, aspect: str, arguments: Arguments, result: Any) -> None:
        has_substance = self.note_result(result)
        if aspect in self._checked or difference(self._example, arguments.arrays()) is None:
            return
        if has_substance:
            self._checked.add(aspect)
        else:
            self._obstacles.setdefault(aspect, f"the original's output {_BLANK}")

    def gaps(self, vary: Sequence[str]) -> list[str]:
        """A sentence for each thing on which the trace was never compared."""
        blank = [path for path, had_substance in self._had_substance.items() if not had_substance]
        gaps = [f"in every run, the original's output{path} {_BLANK}" for path in blank]
        if not any(self._had_substance.values()):
            return gaps[:1] or ["the original returned nothing"]
        usual = "none could be made from the example" if self._example else "no input is a tensor"
        gaps += [
            f"no other {aspect} were checked: {self._obstacles.get(aspect, usual)}"
            for aspect in vary
            if aspect not in self._checked
        ]
        if vary and not all(map(can_vary, self._example)):
            gaps.append("a sparse, quantized or meta input was never changed")
        return gaps

    def is_inconclusive(self, vary: Sequence[str]) -> bool:
        """Whether too little was checked for `verify` to return no finding.

        Many models accept only one size, dtype or rank, so missing some of those is tolerated.
        Missing other values is not.
        """
        if not any(self._had_substance.values()):
            return True
        missed = set(vary) - self._checked
        return bool(self._example and missed) and ("values" in missed or not self._checked)
