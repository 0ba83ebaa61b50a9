"""The `check_trace` option of `trace` and `trace_module`."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from torchshim._common.stack_frames import user_stacklevel
from torchshim._common.uninterrupted_exit import call_then_clean_up
from torchshim.errors import TraceError
from torchshim.jit.module import Module
from torchshim.jit.warning_listener import warning_category
from torchshim.tracing.arguments import Arguments
from torchshim.tracing.comparison import Comparison
from torchshim.tracing.random_replay import SEEDS_ITSELF, RandomReplay
from torchshim.tracing.verify.graph_checks import have_same_operators
from torchshim.tracing.verify.quiet import call_quietly
from torchshim.tracing.verify.saved_state import Parts, SavedState

_ADVICE = "torchshim.verify looks for the cause, and check_trace=False keeps the trace as it is"


def check_trace(
    view: Any,
    method: str,
    function: Callable[..., Any],
    arguments: Arguments,
    tolerance: float,
    retrace: Callable[[Arguments], Module],
) -> None:
    """Compares one method of a trace with the function that was traced.

    Other outputs alone give only a warning, as in torch: rounding can cause them, and so can a
    buffer that both sides update. They are an error if a new trace records other operators.
    """
    what = "the trace" if method == "forward" else f"the trace of {method}"
    heading = f"{what} does not match the original for {arguments.describe()}"
    # As in torch: with gradients, these runs would leave a graph in every buffer that they update.
    original, traced = (
        torch.no_grad()(functools.partial(each)) for each in (function, getattr(view, method))
    )
    replay = RandomReplay(0)
    mismatch = Comparison(original, [arguments], replay).mismatch(traced, tolerance)
    if mismatch is None:
        if replay.seeding_line(lambda: arguments.passed_to(original)):
            raise TraceError(f"{heading}: {SEEDS_ITSELF}; {_ADVICE}")
        return
    if mismatch.error:
        raise mismatch.error

    def records_same_operators() -> bool:
        again = replay.call(lambda: retrace(arguments.fresh()))
        modules = view._torchshim_module, again
        return have_same_operators(*(each.method(method).inlined_graph for each in modules))

    saved = SavedState(Parts([function], []))
    if not call_then_clean_up(saved.restore, call_quietly, records_same_operators):
        raise TraceError(f"{heading}: {mismatch.problem}; {_ADVICE}")
    warnings.warn(f"{heading}: {mismatch.problem}", warning_category(), user_stacklevel())
