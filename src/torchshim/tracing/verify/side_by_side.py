"""Runs a trace beside its original on many inputs, and explains where they differ."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torchshim._common.text import one_line
from torchshim._common.uninterrupted_exit import call_then_clean_up
from torchshim.jit.module import Module
from torchshim.tracing.arguments import Arguments
from torchshim.tracing.comparison import Comparison, Mismatch
from torchshim.tracing.random_replay import SEEDS_ITSELF, RandomReplay
from torchshim.tracing.trace_finding import TraceFinding
from torchshim.tracing.traced_call import model_of, record
from torchshim.tracing.tracing_session import TracingSession
from torchshim.tracing.verify.coverage import Coverage
from torchshim.tracing.verify.device_asserts import call_without_asserts, uses_accelerator
from torchshim.tracing.verify.graph_checks import (
    Divergence,
    Recording,
    training_mode_findings,
)
from torchshim.tracing.verify.other_inputs import OtherInputs, Trial
from torchshim.tracing.verify.saved_state import Parts, SavedState

T = TypeVar("T")

_MAX_ERROR_LENGTH = 200


class _Retracing(TracingSession):
    _quiet = True


_ONLY_GRAPHS_DIFFER = TraceFinding("graph_differs", "the outputs agree, but the operators differ")
_NOT_REPEATABLE = TraceFinding(
    "unchecked",
    "the trace gives another result each time, so it cannot be compared: it may draw random "
    "numbers on a GPU while other threads run, or from a generator of its own",
)


def _failure(error: Exception) -> TraceFinding:
    last_line = str(error).rpartition("\n")[2]
    problem = f"the trace raises: {last_line[:_MAX_ERROR_LENGTH]}"
    if place := re.search(r"^(.+)\((\d+)\): \S+$", str(error), re.MULTILINE):
        return TraceFinding("trace_fails", problem, place[1], int(place[2]))
    return TraceFinding("trace_fails", problem)


def _finding(trial: Trial, symptom: TraceFinding, divergence: Divergence | None) -> TraceFinding:
    """Names the line where the graphs differ if it is known, or else where the trace failed."""
    place = divergence or symptom
    cause = f"; {divergence.cause}" if divergence else ""
    message = f"with {trial.description} ({trial.arguments.describe()}), {symptom.message}{cause}"
    return TraceFinding(symptom.kind, one_line(message), place.file, place.line)


def parts_of(module: Module, original: Callable[..., Any], method: str = "forward") -> Parts:
    """All that running the trace or the original may change."""
    nodes = module.method(method).inlined_graph.all_nodes
    constants = [node.attributes for node in nodes if node.kind == "prim::Constant"]
    return Parts((module, original), constants)


class SideBySide:
    def __init__(
        self,
        module: Module,
        original: Callable[..., Any],
        example: Arguments,
        seed: int,
        method: str = "forward",
    ) -> None:
        self._original, self._example, self._seed = original, example, seed
        # Calling the module would change the input profile in its executor. A plan does not.
        self._plan = module.plan(method)
        self._signature = module.method(method).python_signature(as_torch=True)
        self._graph = module.method(method).inlined_graph
        parts = parts_of(module, original, method)
        self._state = SavedState(parts)
        self._on_accelerator = uses_accelerator([*parts.tensors, *example.fresh().arrays()])
        self._replay = RandomReplay(seed)
        self.coverage = Coverage(example)
        self._example_trace: Recording | None = None
        self._findings: dict[object, TraceFinding] = {}

    def _traced(self, /, *args: Any, **kwargs: Any) -> Any:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return self._plan(*bound.arguments.values())

    def _without_effects(self, action: Callable[[], T]) -> T:
        if self._on_accelerator:
            action = functools.partial(call_without_asserts, action)
        return call_then_clean_up(self._state.restore, action)

    def _run(self, model: Callable[..., Any], calls: list[Arguments]) -> Comparison:
        return self._without_effects(lambda: Comparison(model, calls, self._replay))

    def _retrace(self, arguments: Arguments) -> Recording | None:
        def retrace() -> Recording:
            session = _Retracing(model_of(self._original), strict=False)
            raw = session.graph
            record(session, self._original, arguments.fresh())
            return Recording(session, raw)

        try:
            return self._without_effects(lambda: self._replay.call(retrace))
        except Exception:  # the outputs are still compared, but no line can be named
            return None

    def _divergence(self, arguments: Arguments) -> Divergence | None:
        traced = self._example_trace = self._example_trace or self._retrace(self._example)
        retraced = self._retrace(arguments)
        resized = arguments.describe() != self._example.describe()
        return traced.divergence(retraced, resized=resized) if traced and retraced else None

    def _symptom(self, mismatch: Mismatch) -> TraceFinding:
        if mismatch.error:
            return _failure(mismatch.error)
        with_itself = self._run(self._traced, [mismatch.arguments] * (mismatch.call + 1))
        if self._without_effects(lambda: with_itself.mismatch(self._traced)):
            return _NOT_REPEATABLE
        return TraceFinding("output_differs", mismatch.problem)

    def _compare(self, trials: list[Trial], expected: Comparison, *, graphs: bool = False) -> None:
        """Reports the first difference. `trials` has one entry for each call in `expected`."""
        mismatch = self._without_effects(lambda: expected.mismatch(self._traced))
        trial = trials[mismatch.call if mismatch else 0]
        divergence = self._divergence(trial.arguments) if mismatch or graphs else None
        if mismatch or divergence:
            symptom = self._symptom(mismatch) if mismatch else _ONLY_GRAPHS_DIFFER
            self._report(_finding(trial, symptom, divergence))

    def _check_example(self) -> None:
        trials = [Trial(f"the example{n}", self._example) for n in ("", " a second time")]
        comparison = self._run(self._original, [trial.arguments for trial in trials])
        for outcome in comparison.expected:
            self.coverage.note_result(outcome.result)
        self._compare(trials, comparison)
        run_original = functools.partial(self._example.passed_to, self._original)
        place = self._without_effects(lambda: self._replay.seeding_line(run_original))
        if place is not None:
            self._report(TraceFinding("output_differs", SEEDS_ITSELF, *place))

    def _check_other_inputs(self, aspect: str, trial: Trial) -> None:
        try:
            comparison = self._run(self._original, [trial.arguments])
        except Exception as error:
            self.coverage.note_rejected(aspect, error)
            return
        self.coverage.note_accepted(aspect, trial.arguments, comparison.expected[0].result)
        # Other sizes and dtypes may rightly take another path to the same result.
        self._compare([trial], comparison, graphs=aspect == "values")

    def _report(self, finding: TraceFinding) -> None:
        """Keeps one finding for each line. Any other kind replaces a "graph_differs"."""
        place = finding.file, finding.line
        known = self._findings.get(place)
        if known is None or (known.kind == "graph_differs" and finding.kind != known.kind):
            self._findings[place] = finding

    def agrees_on(self, calls: list[Arguments]) -> bool:
        """Whether the trace and the original give the same results for these calls in a row."""
        expected = self._run(self._original, calls)
        return self._without_effects(lambda: expected.mismatch(self._traced)) is None

    def new_trace_agrees_on(self, calls: list[Arguments]) -> bool:
        """As `agrees_on`, for a trace of the original's next call."""

        def trace_and_compare() -> bool:
            session = _Retracing(model_of(self._original), strict=False)
            self._replay.call(lambda: record(session, self._original, self._example.fresh()))
            pair = SideBySide(session.module, self._original, self._example, self._seed)
            return pair.agrees_on(calls)

        return self._without_effects(trace_and_compare)

    def run(self, vary: Sequence[str]) -> list[TraceFinding]:
        other_inputs = OtherInputs(self._example, self._seed)
        self._check_example()
        for aspect in vary:
            for trial in getattr(other_inputs, aspect)():
                self._check_other_inputs(aspect, trial)
        found = list(self._findings.values())
        located = [finding for finding in found if finding.line is not None]
        return training_mode_findings(self._graph) + (located or found)
