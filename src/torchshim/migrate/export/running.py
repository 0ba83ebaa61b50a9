"""Runs a method's generated code while `torch.export` watches."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, is_concrete_int

from torchshim._trees import leaves
from torchshim.jit.source import SourceLocation
from torchshim.migrate.export import branching, quantized, state
from torchshim.migrate.export.branching import ModelRaises, Side
from torchshim.migrate.export.refusal import NotExportable, Unsupported, refusal

_SHARED = (
    "a branch on a tensor's values passes on something that is later changed in place, "
    "and torch.cond would pass on a copy"
)


def _reason(error: Exception) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    if isinstance(error, ModelRaises):
        return f"the model raises for this input: {error}"
    if isinstance(error, GuardOnDataDependentSymNode):
        return "it depends on a tensor's values in a way that torch.export cannot record"
    return f"torch.export fails on it with {type(error).__name__}: {str(error).strip()[:300]}"


class Run:
    """What the generated code reports to. `fixed_by` is the line that fixed a dynamic size."""

    def __init__(self, places: Sequence[SourceLocation]) -> None:
        self._places = places
        self._place: SourceLocation | None = None
        self._free_sizes: list[Any] = []
        self._changed_at: dict[str, SourceLocation | None] = {}
        self._shared: list[tuple[SourceLocation | None, list[state.Contents]]] = []
        self.fixed_by: SourceLocation | None = None
        self.is_quantized = False

    def _note_fixed_sizes(self) -> None:
        if self.fixed_by is None and any(map(is_concrete_int, self._free_sizes)):
            self.fixed_by = self._place

    def reach(self, index: int) -> None:
        self._note_fixed_sizes()
        self._place = self._places[index]

    def note_change(self, name: str) -> None:
        self._changed_at[name] = self._place

    def store(self, owner: object, value: Any, name: str) -> None:
        state.holder_of(owner, name)[name] = value
        self.note_change(name)

    def unset(self) -> object:
        return branching.UNSET

    def compute_quantized(self, overload: str, *args: Any) -> Any:
        self.is_quantized = True
        return quantized.OPERATORS[overload](*args)

    def refuse(self, reason: str) -> None:
        raise Unsupported(reason)

    def fail(self, exception: str, message: str) -> None:
        raise ModelRaises(f"{exception}: {message}" if message else exception)

    def branch(self, condition: Any, then: Side, otherwise: Side, *operands: Any) -> Any:
        if (truth := branching.known_truth(condition)) is not None:
            return (then if truth else otherwise)(*operands)
        place, shared = self._place, list[state.Contents]()
        self._shared.append((place, shared))

        def from_here(side: Side) -> Side:
            def run(*operands: Any) -> tuple[Any, ...]:
                try:
                    results = side(*operands)
                except ModelRaises:
                    self._place = place
                    raise
                self._place = place
                return results

            return run

        return branching.Branch(operands, shared).take(
            condition, *map(from_here, (then, otherwise))
        )

    def call(
        self, model: torch.nn.Module, method: Callable[..., Any], arguments: inspect.BoundArguments
    ) -> Any:
        """Runs a method of `model`, and leaves its new state in its buffers."""
        tensors = (x for _, x in leaves(arguments.arguments) if isinstance(x, torch.Tensor))
        self._free_sizes = [n for tensor in tensors for n in tensor.shape if not is_concrete_int(n)]
        self._shared = []
        slots = state.slots_below(model)
        try:
            result = method(*arguments.args, **arguments.kwargs)
        except NotExportable:
            raise
        except Exception as error:
            raise refusal(_reason(error), self._place) from error
        self._note_fixed_sizes()
        for place, shared in self._shared:
            if any(each.was_changed_in_place() for each in shared):
                raise refusal(_SHARED, place)
        if (change := state.unexportable_change(slots)) is not None:
            name, reason = change
            raise refusal(reason, self._changed_at.get(name))
        return state.update_buffers(slots, result)
