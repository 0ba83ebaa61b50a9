"""Runs a method's generated code while `torch.export` watches."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from traceback import walk_tb
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    has_free_unbacked_symbols,
    is_concrete_int,
)

from torchshim import _torch
from torchshim._trees import leaves
from torchshim.jit.source import SourceLocation
from torchshim.migrate.export import branching, numbers, quantized, state
from torchshim.migrate.export.aliases import Aliases
from torchshim.migrate.export.branching import ModelRaises, Side, Trial
from torchshim.migrate.export.refusal import TOO_DEEP, NotExportable, Unsupported, named, refusal
from torchshim.migrate.export.sizes import DynamicSizes
from torchshim.migrate.export.transcript import Transcript

# Torch's code for tracing, saving, loading and running a cond recurses with each level.
_MAX_NESTED_CONDS = 20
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
    if isinstance(error, RecursionError):
        return TOO_DEEP
    return f"torch.export fails on it with {type(error).__name__}: {str(error).strip()[:300]}"


def is_operator_error(error: BaseException | None) -> bool:
    """Whether an operator rejected its arguments, as it would in the program too."""
    if error is None or type(error) not in (RuntimeError, IndexError):
        return False
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    callers = [name for name in modules if name.startswith("torchshim")]
    return callers[-1:] in ([state.GENERATED], [quantized.__name__])


class Run:
    """One call, which the generated code reports to.

    With `size_conds`, a branch on a dynamic size becomes a cond. Otherwise it takes the example's
    side. In a rehearsal, an operator that fails in one side of a cond counts as a `raise`.
    """

    def __init__(
        self,
        places: Sequence[SourceLocation],
        arguments: inspect.BoundArguments,
        *,
        size_conds: bool = False,
        is_rehearsal: bool = False,
    ) -> None:
        self._places, self._arguments = places, arguments
        self._size_conds, self._is_rehearsal = size_conds, is_rehearsal
        self._changed_at: dict[str, SourceLocation | None] = {}
        self._shared: list[tuple[SourceLocation | None, list[state.Contents]]] = []
        self._aliases = Aliases()
        self._open_conds: list[bool] = []  # for each, whether it is on a size
        self.place: SourceLocation | None = None
        self.sizes, self.transcript = DynamicSizes(arguments.arguments), Transcript()
        self._is_compared = is_rehearsal or bool(self.sizes.sizes)
        self.guard_places: list[SourceLocation | None] = []
        """The line that made each of torch's guards on sizes."""
        self.fixed_by: SourceLocation | None = None
        """The line that fixed a dynamic size."""
        self.notes: dict[str, None] = {}
        self.tried_size_cond = self.is_quantized = False
        self._leave_place()

    def _leave_place(self) -> None:
        self.guard_places += [self.place] * (self.sizes.guard_count() - len(self.guard_places))
        if self.fixed_by is None and any(map(is_concrete_int, self.sizes.sizes.values())):
            self.fixed_by = self.place

    def _move_to(self, place: SourceLocation | None) -> None:
        self._leave_place()
        self.place = place

    def reach(self, index: int) -> None:
        self._move_to(self._places[index])

    def rely_on(self, *values: Any) -> None:
        """The numbers among the values go into something that may need them to be constants."""
        if self._is_compared:
            self.transcript.add(self.place, values, may_be_fixed=True)

    def pass_on(self, *values: Any) -> None:
        """The numbers among the values go into a computation that the program repeats."""
        if self._is_compared:
            self.transcript.add(self.place, values)

    def rely_on_squeeze(self, tensor: torch.Tensor, dims: int | list[int] | None = None) -> None:
        """Torch takes a size that values decide not to be 1, and does not check that."""
        for axis in range(tensor.dim()) if dims is None else (d for _, d in leaves(dims)):
            if tensor.dim() and has_free_unbacked_symbols(size := tensor.shape[axis]):
                cause = named(self.place)
                note = f"the program rejects values that make a squeezed size 1, because of {cause}"
                _torch.assert_when_run(numbers.as_tensor(size) != 1, note)
                self.notes[note] = None

    def note_change(self, name: str) -> None:
        self._changed_at[name] = self.place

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

    def branch(
        self, condition: Any, then: Side, otherwise: Side, first: bool, *operands: Any
    ) -> Any:
        """`first` says which side to try first. If that one raises, the other is run only once."""
        scalars = [
            each if isinstance(each, (int, float, *numbers.SYMBOLIC)) else None for each in operands
        ]
        key, place = self.transcript.add(self.place, [condition, *scalars]), self.place

        def run(side: bool, *operands: Any) -> tuple[Any, ...]:
            with self.transcript.inside(key, side):
                results = (then if side else otherwise)(*operands)
                self.pass_on(results)
                return results

        is_on_size = self._size_conds and branching.depends_on_sizes(condition)
        if is_on_size or (truth := branching.known_truth(condition)) is None:
            self.tried_size_cond |= is_on_size
            self._shared.append((place, shared := list[state.Contents]()))
            branch, trials = branching.Branch(operands, self._aliases, shared), {}
            for side in (first, not first):
                trial = self._record(branch, functools.partial(run, side), is_on_size)
                if isinstance(trial, ModelRaises):
                    break
                trials[side] = trial
            else:
                return branch.choose(condition, trials[True], trials[False], is_on_size)
            # A guard tells torch about the sizes, but would hold outside an open cond as well.
            if not is_on_size or any(self._open_conds):
                flag = branching.as_flag(condition)
                _torch.assert_when_run(flag.logical_not() if side else flag, str(trial))
                return run(not side, *operands)
            truth = bool(branching.known_truth(condition))
        self.transcript.note_decision(key, truth)
        return run(truth, *operands)

    def _record(
        self, branch: branching.Branch, side: Side, is_on_size: bool
    ) -> Trial | ModelRaises:
        if len(self._open_conds) == _MAX_NESTED_CONDS:
            raise Unsupported(
                f"branches on a tensor's values are nested over {_MAX_NESTED_CONDS} deep"
            )
        place = self.place

        def from_here(*operands: Any) -> tuple[Any, ...]:
            try:
                results = side(*operands)
            except Exception as error:
                if isinstance(error, ModelRaises) or (
                    self._is_rehearsal and is_operator_error(error)
                ):
                    self._move_to(place)
                    raise ModelRaises(*error.args) from None
                raise
            self._move_to(place)
            return results

        self._open_conds.append(is_on_size)
        try:
            return branch.record(from_here)
        finally:
            self._open_conds.pop()

    def call(self, model: torch.nn.Module, method: Callable[..., Any]) -> Any:
        """Runs a method of `model`, and leaves its new state in its buffers."""
        slots = state.slots_below(model)
        try:
            result = method(*self._arguments.args, **self._arguments.kwargs)
        except NotExportable:
            raise
        except Exception as error:
            raise refusal(_reason(error), self.place) from error
        self.rely_on(result)
        self._leave_place()
        for place, shared in self._shared:
            if any(each.was_changed_in_place() for each in shared):
                raise refusal(_SHARED, place)
        if (change := state.unexportable_change(slots, self._aliases)) is not None:
            name, reason = change
            raise refusal(reason, self._changed_at.get(name))
        return state.update_buffers(slots, result)
