"""Refuses a trace of a model's first call when the model's later calls compute something else.

After `self.h = x if self.h is None else self.h + x`, for example, the trace would take the first
side for ever. A first call that only fills a cache is harmless, so the two cases are told apart by
running the trace beside the model.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchshim.errors import TraceError
from torchshim.jit.module import Module
from torchshim.tracing.arguments import Arguments
from torchshim.tracing.verify.quiet import call_quietly
from torchshim.tracing.verify.side_by_side import SideBySide


def _nudged(tensor: Any) -> Any:
    """Other values, which stay in [0, 1] if the example's are."""
    return tensor.detach() * 0.9 + 0.05 if tensor.is_floating_point() else tensor


def require_like_later_calls(
    module: Module, method: str, function: Callable[..., Any], example: Arguments, state: str
) -> None:
    """`state` names a tensor that the traced call set up. The model is left as it was."""

    def is_caused_by_first_call() -> bool:
        pair = SideBySide(module, function, example, 0, method)
        # State that was made from the example may show only on another input.
        for calls in ([example], [example, example.fresh().map_arrays(_nudged)]):
            if not pair.agrees_on(calls):
                return pair.new_trace_agrees_on(calls)
        return False

    try:
        is_wrong = call_quietly(is_caused_by_first_call)
    except Exception:
        return  # The model cannot be called again, so nothing shows the trace to be wrong.
    if is_wrong:
        raise TraceError(
            f"the traced call set up {state}, and later calls of the model give other results "
            "than this trace would: call the model once before you trace it or, for a trace that "
            "always starts afresh, reset that state at the start of the traced code"
        )
