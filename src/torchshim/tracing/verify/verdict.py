"""One whole run of `verify`, from waiting for the model to saying what was left unchecked."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torchshim._common.stack_frames import user_stacklevel
from torchshim.jit.module import Module
from torchshim.tracing.arguments import Arguments
from torchshim.tracing.trace_finding import TraceFinding
from torchshim.tracing.verify.quiet import call_quietly
from torchshim.tracing.verify.side_by_side import SideBySide, parts_of
from torchshim.tracing.verify.turns import call_in_turn

_ADVICE = "compare the two yourself, on other inputs that the original accepts"


def findings_for(
    module: Module, original: Callable[..., Any], example: Arguments, vary: Sequence[str], seed: int
) -> list[TraceFinding]:
    def compare() -> tuple[SideBySide, list[TraceFinding]]:
        pair = SideBySide(module, original, example, seed)
        # The model's warnings would be about inputs that we made up.
        return pair, call_quietly(lambda: pair.run(vary))

    parts = parts_of(module, original)
    pair, findings = call_in_turn(parts.identities(), compare)
    if any(finding.kind != "training_mode" for finding in findings):
        return findings
    gaps = "; ".join(pair.coverage.gaps(vary))
    if pair.coverage.is_inconclusive(vary):
        return [*findings, TraceFinding("unchecked", f"{gaps}: {_ADVICE}")]
    if gaps:
        warnings.warn(f"verify: {gaps}", stacklevel=user_stacklevel())
    return findings
