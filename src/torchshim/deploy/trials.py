"""Runs a written file in its own runtime, beside the original."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from torchshim._common.out_of_memory import is_out_of_memory
from torchshim._common.text import one_line
from torchshim.deploy.free_axes import FreeAxes, with_shapes
from torchshim.deploy.input_rules import InputRules
from torchshim.deploy.sources import Source
from torchshim.errors import TorchError
from torchshim.migrate.export.refusal import NotExportable
from torchshim.tracing.agreement import difference
from torchshim.tracing.arguments import Arguments
from torchshim.tracing.comparison import Comparison, Model
from torchshim.tracing.random_replay import RandomReplay

# State that is carried over wrongly may take a few calls to show.
_CALLS = 4


class _Trial(NamedTuple):
    """A series of calls from the initial state. A probe uses sizes that the user did not give."""

    arguments: Arguments
    comparison: Comparison
    is_probe: bool


class Trials:
    """Records the original's results up front, to free its copy before a runtime is loaded."""

    def __init__(
        self, source: Source, method: str, axes: FreeAxes, rules: InputRules, tolerance: float
    ) -> None:
        self._tolerance = tolerance
        self._source, self._method, self._free_axes = source, method, rules.distinct_axes()
        self._trials = [_Trial(axes.stated, self._expected(axes.stated), False)]
        if axes.has_grown:
            self._trials.append(_Trial(axes.example, self._expected(axes.example), False))
        for options in rules.probes():
            resized = [with_shapes(axes.example, shapes) for shapes in options]
            tried = {each.arguments.describe() for each in self._trials}
            if not resized or resized[0].describe() not in tried:
                self._trials += list(self._first_accepted(resized))

    def _expected(self, arguments: Arguments, seed: int = 0) -> Comparison:
        def record(grad: bool) -> Comparison:
            with self._source.copy_of(self._method) as original, torch.set_grad_enabled(grad):
                return Comparison(original, [arguments] * _CALLS, RandomReplay(seed))

        try:
            return record(grad=False)
        except TorchError:
            return record(grad=True)  # The model may call autograd itself.

    def _first_accepted(self, options: Sequence[Arguments]) -> Iterator[_Trial]:
        for arguments in options:
            try:
                yield _Trial(arguments, self._expected(arguments), True)
                return
            except TorchError as error:  # A size that the original rejects proves nothing.
                if is_out_of_memory(error):
                    raise

    def _hint(self, trial: _Trial) -> str:
        if self._source.model.training:
            return ". The model is in training mode, which --eval or eval() changes"
        if difference(trial.comparison.expected, self._expected(trial.arguments, 1).expected):
            return (
                ". The model draws random numbers, and this runtime draws others, so it cannot be "
                "checked: decompile it, and make those numbers an argument"
            )
        return ""

    def run(
        self, what: str, start: Callable[[], Model], may_reject: Callable[[Arguments], bool]
    ) -> dict[str, list[int]]:
        """Raises unless each trial matches. Returns the sizes that matched, for each free axis.

        `start` returns the runtime's model in its initial state. `may_reject` says whether an error
        is acceptable for a probe's arguments, because the exported program rejects them too.
        """
        matched = []
        for trial in self._trials:
            with torch.no_grad():
                mismatch = trial.comparison.mismatch(start(), self._tolerance)
            if mismatch is None:
                matched.append(trial.arguments.arrays())
                continue
            error = mismatch.error
            is_rejected = error is not None and mismatch.call == 0 and not is_out_of_memory(error)
            if not (is_rejected and trial.is_probe and may_reject(trial.arguments)):
                call = f"in call {mismatch.call + 1} " if mismatch.call else ""
                hint = "" if error else self._hint(trial)
                problem = f"cannot export the model: {what} is wrong {call}{mismatch}{hint}"
                raise NotExportable(one_line(problem)) from error
        return {
            label: sorted({tensors[index].shape[axis] for tensors in matched})
            for label, (index, axis) in self._free_axes.items()
        }
