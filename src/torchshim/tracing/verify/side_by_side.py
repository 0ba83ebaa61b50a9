"""Runs a trace beside its original on many inputs, and explains where they part."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torchshim._text import one_line
from torchshim._trees import map_leaves
from torchshim.errors import TorchError
from torchshim.jit.module import Module
from torchshim.tensor import Tensor, is_array
from torchshim.tracing.compare import difference
from torchshim.tracing.example import Arguments
from torchshim.tracing.randomness import seeded
from torchshim.tracing.session import TracingSession
from torchshim.tracing.trace import model_of, record
from torchshim.tracing.trace_finding import TraceFinding
from torchshim.tracing.verify.graph_checks import (
    Divergence,
    Recording,
    training_mode_findings,
)
from torchshim.tracing.verify.other_inputs import Variant, Variants
from torchshim.tracing.verify.saved_state import SavedState

_MAX_ERROR_LENGTH = 200


class _Retracing(TracingSession):
    _quiet = True


def _snapshot(result: Any) -> Any:
    """A result may be a view of state that is about to be restored."""
    return map_leaves(lambda x: Tensor(x).torch().detach().clone() if is_array(x) else x, result)


class Verification:
    def __init__(
        self, module: Module, original: Callable[..., Any], example: Arguments, seed: int
    ) -> None:
        self._original, self._example, self._seed = original, example, seed
        # A plan leaves alone what the module's executor has learned about its inputs.
        self._plan = module.plan()
        self._signature = module.method("forward").python_signature(as_torch=True)
        self._graph = module.method("forward").inlined_graph
        self._state = SavedState(module, original)
        constants = (node for node in self._graph.all_nodes if node.kind == "prim::Constant")
        self._state.include([node.attributes for node in constants])
        self._findings: dict[object, TraceFinding] = {}

    def _traced(self, /, *args: Any, **kwargs: Any) -> Any:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return self._plan(*bound.arguments.values())

    def _run(
        self, function: Callable[..., Any], arguments: Arguments, calls: int
    ) -> tuple[Any, Any]:
        """The last call's result, and its inputs as it left them."""
        try:
            with seeded(self._seed):
                for _ in range(calls):
                    inputs = arguments.fresh()
                    result = _snapshot(function(*inputs.args, **inputs.kwargs))
            return result, inputs.arrays()
        finally:
            self._state.restore()

    def _retrace(self, arguments: Arguments) -> Recording | None:
        try:
            with seeded(self._seed):
                session = _Retracing(model_of(self._original), strict=False)
                raw = session.graph
                record(session, self._original, arguments.fresh())
            return Recording(session, raw)
        except Exception:  # then there is no line to name, but the outputs still tell
            return None
        finally:
            self._state.restore()

    @functools.cached_property
    def _example_trace(self) -> Recording | None:
        return self._retrace(self._example)

    def _divergence(self, arguments: Arguments) -> Divergence | None:
        traced, retraced = self._example_trace, self._retrace(arguments)
        resized = arguments.describe() != self._example.describe()
        return traced.divergence(retraced, resized=resized) if traced and retraced else None

    def _check(self, variant: Variant, *, calls: int = 1, compare_graphs: bool = False) -> None:
        try:
            expected, expected_inputs = self._run(self._original, variant.arguments, calls)
        except Exception:
            if variant.arguments is self._example:
                raise
            return
        kind, place = "output_differs", None
        try:
            actual, actual_inputs = self._run(self._traced, variant.arguments, calls)
        except (TorchError, TypeError) as error:
            lines = str(error).splitlines() or [""]
            kind, problem = "trace_fails", f"the trace raises: {lines[-1][:_MAX_ERROR_LENGTH]}"
            place = re.search(r"^(.+)\((\d+)\): \S+$", str(error), re.MULTILINE)
        else:
            problem = difference(expected, actual) or ""
            if not problem and difference(expected_inputs, actual_inputs):
                problem = "the original changes its inputs in another way than the trace"
        divergence = self._divergence(variant.arguments) if problem or compare_graphs else None
        if divergence and not problem:
            kind, problem = "graph_differs", "the outputs agree, but the operators differ"
        if problem:
            file, line = (
                divergence[1:]
                if divergence
                else (place[1], int(place[2]))
                if place
                else (None, None)
            )
            cause = f"; {divergence.cause}" if divergence else ""
            message = (
                f"with {variant.description} ({variant.arguments.describe()}), {problem}{cause}"
            )
            self._report(TraceFinding(kind, one_line(message), file, line))

    def _report(self, finding: TraceFinding) -> None:
        """Keeps one finding for each line, and prefers proof to suspicion."""
        place = finding.file, finding.line
        known = self._findings.get(place)
        if known is None or (known.kind == "graph_differs" != finding.kind):
            self._findings[place] = finding

    def run(self, vary: Sequence[str]) -> list[TraceFinding]:
        variants = Variants(self._example, self._seed)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the model's complaints about inputs that we made up
            self._check(Variant("the example", self._example))
            self._check(Variant("the example a second time", self._example), calls=2)
            for aspect in vary:
                for variant in getattr(variants, aspect)():
                    # Other sizes and dtypes may rightly take another path to the same result.
                    self._check(variant, compare_graphs=aspect == "values")
        found = list(self._findings.values())
        located = [finding for finding in found if finding.line is not None]
        return training_mode_findings(self._graph) + (located or found)
