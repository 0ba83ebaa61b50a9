"""Checking a trace against its original: `verify`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torchshim._common.argument_checks import integer, wrong_type
from torchshim.errors import TraceError
from torchshim.jit.sharing import compiled_module
from torchshim.jit.tracing_state import TracingState
from torchshim.tracing.arguments import Arguments
from torchshim.tracing.trace_finding import TraceFinding
from torchshim.tracing.traced_call import require_traceable

_ASPECTS = ("values", "sizes", "dtypes", "ranks")


def verify(
    module: Any,
    fn_or_model: Callable[..., Any],
    example_inputs: object,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    vary: Iterable[str] = ("values", "sizes"),
    seed: int = 0,
) -> list[TraceFinding]:
    """Compares a trace with its original on inputs made from the example.

    An empty list means that no difference was found, which is evidence but not proof. `vary` may
    also hold "dtypes" and "ranks". Inputs that the original rejects are skipped. If no input with
    other values could be checked, or no other input at all, the result has an "unchecked" finding.
    If only other sizes, dtypes or ranks could not be checked, there is a warning. The model and the
    inputs are left as they were.
    """
    from torchshim.tracing.verify.verdict import findings_for

    compiled = compiled_module(module)
    if compiled is None:
        raise wrong_type("module", "a Module, its torch view or a ScriptModule", module)
    require_traceable(fn_or_model)
    aspects = [vary] if isinstance(vary, str) else list(vary)
    if unknown := [aspect for aspect in aspects if aspect not in _ASPECTS]:
        raise ValueError(f"cannot vary {unknown[0]!r}: choose from {', '.join(_ASPECTS)}")
    if TracingState.current() is not None:
        raise TraceError("verify cannot run inside a trace: finish that first")
    example = Arguments.of(example_inputs, example_kwargs)
    return findings_for(compiled, fn_or_model, example, aspects, integer("seed", seed))
