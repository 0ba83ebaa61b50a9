"""The harness that runs two models on the same calls, and finds where they first disagree."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torchshim._common.trees import map_leaves
from torchshim.jit.objects import Object
from torchshim.tensor import Tensor, is_array
from torchshim.tracing.agreement import difference
from torchshim.tracing.arguments import Arguments
from torchshim.tracing.random_replay import RandomReplay

Model = Callable[..., Any]


class Outcome(NamedTuple):
    """A call's result, and its tensor arguments after the call."""

    result: Any
    inputs: list[Any]


class Mismatch(NamedTuple):
    call: int  # counted from 0
    arguments: Arguments
    problem: str
    error: Exception | None = None  # what the candidate raised

    def __str__(self) -> str:
        return f"for {self.arguments.describe()}: {self.problem}"


def _snapshot(leaf: Any) -> Any:
    """A copy that no later call changes, in a form that TorchScript and Python have in common."""
    if is_array(leaf):
        return Tensor(leaf).torch().detach().clone()
    if isinstance(leaf, enum.Enum):
        return leaf.value
    if isinstance(leaf, torch.device):
        return str(leaf)
    if isinstance(leaf, Object):
        fields = {each.name: leaf.read(each.name, as_torch=True) for each in leaf.type.attributes}
        return map_leaves(_snapshot, fields)
    return map_leaves(_snapshot, vars(leaf)) if hasattr(leaf, "__dict__") else leaf


def _outcome(model: Model, arguments: Arguments) -> Outcome:
    args, kwargs = inputs = arguments.fresh()
    return Outcome(map_leaves(_snapshot, model(*args, **kwargs)), inputs.arrays())


class Comparison:
    """The original's results for a series of calls, against which candidates are compared.

    The constructor runs the original, and passes on any error that it raises. Each call gets fresh
    copies of its arguments, and each model the same random numbers. A model keeps its state from
    one call to the next. The grad mode is the caller's.
    """

    def __init__(
        self, original: Model, calls: Sequence[Arguments], replay: RandomReplay | None = None
    ) -> None:
        self._calls, self._replay = calls, replay or RandomReplay(0)
        self.expected = self._replay.call(lambda: [_outcome(original, each) for each in calls])

    def mismatch(self, candidate: Model, tolerance: float = 0.0) -> Mismatch | None:
        """Makes the same calls on the candidate, and returns the first difference, if any."""
        return self._replay.call(lambda: self._first_mismatch(candidate, tolerance))

    def _first_mismatch(self, candidate: Model, tolerance: float) -> Mismatch | None:
        for call, (arguments, expected) in enumerate(zip(self._calls, self.expected, strict=True)):
            try:
                actual = _outcome(candidate, arguments)
            except Exception as error:
                problem = f"it raises {type(error).__name__}: {str(error)[:300]}"
                return Mismatch(call, arguments, problem, error)
            if found := difference(expected.result, actual.result, tolerance):
                return Mismatch(call, arguments, found)
            if difference(expected.inputs, actual.inputs, tolerance):
                return Mismatch(call, arguments, "the original changes its inputs in another way")
        return None
