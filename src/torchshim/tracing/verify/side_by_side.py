"""Runs a trace beside its original on many inputs, and explains where they part."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from torchshim._interrupts import call_then_clean_up
from torchshim._text import one_line
from torchshim._trees import map_leaves
from torchshim.errors import TorchError
from torchshim.jit.module import Module
from torchshim.tensor import Tensor, is_array
from torchshim.tracing.compare import difference
from torchshim.tracing.example import Arguments
from torchshim.tracing.randomness import SEEDS_ITSELF, Replay
from torchshim.tracing.session import TracingSession
from torchshim.tracing.trace import model_of, record
from torchshim.tracing.trace_finding import TraceFinding
from torchshim.tracing.verify.coverage import Coverage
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


class _Outcome(NamedTuple):
    """The last call's result, and its inputs as it left them."""

    result: Any
    inputs: list[Any]


class _Mismatch(NamedTuple):
    kind: str
    problem: str
    file: str | None = None
    line: int | None = None


_OTHER_INPUT_CHANGES = "the original changes its inputs in another way than the trace"
_ONLY_GRAPHS_DIFFER = _Mismatch("graph_differs", "the outputs agree, but the operators differ")
_NOT_REPEATABLE = _Mismatch(
    "unchecked",
    "the trace gives another result each time, so it cannot be compared: it may draw random "
    "numbers on a GPU while other threads run, or from a generator of its own",
)


def _failure(error: Exception) -> _Mismatch:
    last_line = str(error).rpartition("\n")[2]
    problem = f"the trace raises: {last_line[:_MAX_ERROR_LENGTH]}"
    if place := re.search(r"^(.+)\((\d+)\): \S+$", str(error), re.MULTILINE):
        return _Mismatch("trace_fails", problem, place[1], int(place[2]))
    return _Mismatch("trace_fails", problem)


def _finding(trial: Trial, mismatch: _Mismatch, divergence: Divergence | None) -> TraceFinding:
    """Where the graphs part is a better place to name than where the trace failed."""
    place = divergence or mismatch
    cause = f"; {divergence.cause}" if divergence else ""
    message = f"with {trial.description} ({trial.arguments.describe()}), {mismatch.problem}{cause}"
    return TraceFinding(mismatch.kind, one_line(message), place.file, place.line)


def _snapshot(result: Any) -> Any:
    """A result may be a view of state that is about to be restored."""
    return map_leaves(lambda x: Tensor(x).torch().detach().clone() if is_array(x) else x, result)


def parts_of(module: Module, original: Callable[..., Any]) -> Parts:
    """All that running the trace or the original may change."""
    nodes = module.method("forward").inlined_graph.all_nodes
    constants = [node.attributes for node in nodes if node.kind == "prim::Constant"]
    return Parts((module, original), constants)


class SideBySide:
    def __init__(
        self, module: Module, original: Callable[..., Any], example: Arguments, seed: int
    ) -> None:
        self._original, self._example, self._seed = original, example, seed
        # A plan leaves alone what the module's executor has learned about its inputs.
        self._plan = module.plan()
        self._signature = module.method("forward").python_signature(as_torch=True)
        self._graph = module.method("forward").inlined_graph
        self._state = SavedState(parts_of(module, original))
        self._replay = Replay(seed)
        self.coverage = Coverage(example)
        self._example_trace: Recording | None = None
        self._findings: dict[object, TraceFinding] = {}

    def _traced(self, /, *args: Any, **kwargs: Any) -> Any:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return self._plan(*bound.arguments.values())

    def _without_effects(self, action: Callable[[], T]) -> T:
        return call_then_clean_up(self._state.restore, lambda: self._replay.call(action))

    def _run(self, function: Callable[..., Any], arguments: Arguments, calls: int) -> _Outcome:
        def call() -> _Outcome:
            for _ in range(calls):
                inputs = arguments.fresh()
                result = _snapshot(function(*inputs.args, **inputs.kwargs))
            return _Outcome(result, inputs.arrays())

        return self._without_effects(call)

    def _retrace(self, arguments: Arguments) -> Recording | None:
        def retrace() -> Recording:
            session = _Retracing(model_of(self._original), strict=False)
            raw = session.graph
            record(session, self._original, arguments.fresh())
            return Recording(session, raw)

        try:
            return self._without_effects(retrace)
        except Exception:  # then there is no line to name, but the outputs still tell
            return None

    def _divergence(self, arguments: Arguments) -> Divergence | None:
        traced = self._example_trace = self._example_trace or self._retrace(self._example)
        retraced = self._retrace(arguments)
        resized = arguments.describe() != self._example.describe()
        return traced.divergence(retraced, resized=resized) if traced and retraced else None

    def _mismatch(self, trial: Trial, expected: _Outcome, calls: int) -> _Mismatch | None:
        """Runs the trace, and says how it differs from the original's outcome."""
        try:
            actual = self._run(self._traced, trial.arguments, calls)
            problem = difference(expected.result, actual.result)
            if problem and difference(actual, self._run(self._traced, trial.arguments, calls)):
                return _NOT_REPEATABLE
        except (TorchError, TypeError) as error:
            return _failure(error)
        if problem:
            return _Mismatch("output_differs", problem)
        if difference(expected.inputs, actual.inputs):
            return _Mismatch("output_differs", _OTHER_INPUT_CHANGES)
        return None

    def _compare(
        self, trial: Trial, expected: _Outcome, calls: int = 1, *, compare_graphs: bool = False
    ) -> None:
        mismatch = self._mismatch(trial, expected, calls)
        divergence = self._divergence(trial.arguments) if mismatch or compare_graphs else None
        if mismatch or divergence:
            self._report(_finding(trial, mismatch or _ONLY_GRAPHS_DIFFER, divergence))

    def _check_example(self) -> None:
        for calls, description in ((1, "the example"), (2, "the example a second time")):
            expected = self._run(self._original, self._example, calls)
            self.coverage.note_result(expected.result)
            self._compare(Trial(description, self._example), expected, calls)
        run_original = functools.partial(self._example.passed_to, self._original)
        place = call_then_clean_up(self._state.restore, self._replay.seeding_line, run_original)
        if place is not None:
            self._report(TraceFinding("output_differs", SEEDS_ITSELF, *place))

    def _check_other_inputs(self, aspect: str, trial: Trial) -> None:
        try:
            expected = self._run(self._original, trial.arguments, 1)
        except Exception as error:
            self.coverage.note_rejected(aspect, error)
            return
        self.coverage.note_accepted(aspect, trial.arguments, expected.result)
        # Other sizes and dtypes may rightly take another path to the same result.
        self._compare(trial, expected, compare_graphs=aspect == "values")

    def _report(self, finding: TraceFinding) -> None:
        """Keeps one finding for each line, and prefers proof to suspicion."""
        place = finding.file, finding.line
        known = self._findings.get(place)
        if known is None or (known.kind == "graph_differs" and finding.kind != known.kind):
            self._findings[place] = finding

    def run(self, vary: Sequence[str]) -> list[TraceFinding]:
        other_inputs = OtherInputs(self._example, self._seed)
        self._check_example()
        for aspect in vary:
            for trial in getattr(other_inputs, aspect)():
                self._check_other_inputs(aspect, trial)
        found = list(self._findings.values())
        located = [finding for finding in found if finding.line is not None]
        return training_mode_findings(self._graph) + (located or found)
