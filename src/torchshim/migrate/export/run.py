"""Runs a method's generated code under `torch.export`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    has_free_unbacked_symbols,
    is_concrete_int,
)

from torchshim._common.trees import leaves
from torchshim.jit.source import SourceLocation
from torchshim.migrate.export import cond, gradients, numbers, quantized, state
from torchshim.migrate.export.aliases import SHARED, Aliases
from torchshim.migrate.export.blame import Origins, is_operator_error
from torchshim.migrate.export.branch import (
    UNSET,
    Branch,
    ModelRaises,
    Side,
    Trial,
    as_flag,
    depends_on_sizes,
    known_truth,
    truth_unless_empty,
)
from torchshim.migrate.export.dynamic_sizes import DynamicSizes
from torchshim.migrate.export.internals import torch_symbols
from torchshim.migrate.export.kept_state import KeptState
from torchshim.migrate.export.refusal import (
    BRANCH,
    NotExportable,
    Unsupported,
    named,
    refusal,
)
from torchshim.migrate.export.torch_calls import TorchCalls
from torchshim.migrate.export.transcript import Transcript

# Torch's code for tracing, saving, loading and running a cond recurses with each level.
_MAX_NESTED_CONDS = 20
_FIRST_CALL_DIFFERS = (
    "the first call, which sets up its state, differs from the later ones in more than a cond can "
    "hold, such as the kind of its result; make one call before exporting, or use --warm-up"
)


class _Rejected(NamedTuple):
    side: bool
    message: str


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
        calls_autograd: bool = False,
    ) -> None:
        self._places, self._arguments = places, arguments
        self._size_conds, self._is_rehearsal = size_conds, is_rehearsal
        self._changed_at: dict[str, SourceLocation | None] = {}
        self._shared: list[tuple[SourceLocation | None, list[state.Contents]]] = []
        self.aliases = Aliases()
        self.calls = TorchCalls(self.aliases, calls_autograd, self._unless_empty)
        self._calls_autograd, self._origins = calls_autograd, Origins()
        self._open_conds: list[bool] = []  # for each, whether it is on a size
        self._state_conds = self._cuts = 0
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
        self._origins.note(self.place)
        self.guard_places += [self.place] * (self.sizes.guard_count() - len(self.guard_places))
        if self.fixed_by is None and any(map(is_concrete_int, self.sizes.sizes.values())):
            self.fixed_by = self.place

    def reach(self, index: int) -> None:
        self.move_to(self._places[index])

    def rely_on(self, *values: Any) -> None:
        """Records numbers that an operator takes, and that torch may turn into constants."""
        if self._is_compared:
            self.transcript.add(self.place, values, may_be_fixed=True)

    def pass_on(self, *values: Any) -> None:
        """Records numbers that the program computes again when it runs."""
        if self._is_compared:
            self.transcript.add(self.place, values)

    def rely_on_squeeze(self, tensor: torch.Tensor, dims: int | list[int] | None = None) -> None:
        """Asserts that no data-dependent size is 1, which torch's `squeeze` assumes unchecked."""
        for axis in range(tensor.dim()) if dims is None else (d for _, d in leaves(dims)):
            if tensor.dim() and has_free_unbacked_symbols(size := tensor.shape[axis]):
                cause = named(self.place)
                note = f"the program rejects values that make a squeezed size 1, because of {cause}"
                torch_symbols.assert_when_run(numbers.as_tensor(size) != 1, note)
                self.notes[note] = None

    def _note_on_nothing(self, place: SourceLocation | None) -> str:
        note = f"the program rejects values that give an empty selection in {named(place)}"
        self.notes[note] = None
        return note

    def _unless_empty(self, expression: Any, shapes: Any) -> bool | None:
        if (truth := numbers.truth_unless_empty(expression, shapes)) is not None:
            self._note_on_nothing(self.place)
        return truth

    def note_cut(self) -> None:
        """Counts a use of `detach`, `no_grad` or autograd, which a recorded graph may not show."""
        self._cuts += 1

    def note_change(self, name: str) -> None:
        self._changed_at[name] = self.place

    def changed_at(self, name: str) -> SourceLocation | None:
        return self._changed_at.get(name)

    def move_to(self, place: SourceLocation | None) -> None:
        self._leave_place()
        self.place = place

    def choose(self, flag: torch.Tensor, then: Callable[[], Any], otherwise: Any) -> Any:
        """A cond between two versions of the whole call. `otherwise` is recorded first."""
        operands = self._model, *self._arguments.arguments.values()
        sides = (lambda *_: (then(),)), (lambda *_: (otherwise(),))
        self._state_conds += 1
        try:
            return self.branch(flag, *sides, False, *operands)[0]
        except Unsupported as error:
            if self.place is not None:
                raise
            raise Unsupported(_FIRST_CALL_DIFFERS) from error
        finally:
            self._state_conds -= 1

    def store(self, owner: object, value: Any, name: str) -> None:
        state.holder_of(owner, name)[name] = self.calls.current(value)
        self.note_change(name)

    def set_data(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        """`tensor.data = data`. Later uses get the new data; earlier views keep their values."""
        tensor = self.calls.current(tensor)
        if len(self._open_conds) > self._state_conds:
            raise Unsupported(f"{BRANCH} sets a tensor's data")
        if any(leaf is tensor for _, leaf in leaves(self._given)):
            raise Unsupported("it sets the data of an argument, which a program cannot do")
        slots = state.slots_below(self._model)
        self.calls.replaced[id(tensor)] = tensor, data.detach()
        for slot in slots:
            if (value := self.calls.current(slot.value)) is not slot.value:
                self.store(slot.owner, value, slot.name)

    def unset(self) -> object:
        return UNSET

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
        """Runs an `if`. `first` is the side to record first; if it raises, the other runs once."""
        operands = tuple(map(self.calls.current, operands)) if self.calls.replaced else operands
        scalars = [
            each if isinstance(each, (int, float, *numbers.SYMBOLIC)) else None for each in operands
        ]
        key, place = self.transcript.add(self.place, [condition, *scalars]), self.place

        def run(side: bool, *operands: Any) -> tuple[Any, ...]:
            with self.transcript.inside(key, side):
                results = (then if side else otherwise)(*operands)
                self.pass_on(results)
                return results

        is_on_size = self._size_conds and depends_on_sizes(condition)
        if is_on_size or (truth := known_truth(condition)) is None:
            self.tried_size_cond |= is_on_size
            try:
                outcome = self._cond(condition, run, first, operands, is_on_size)
            except (Unsupported, GuardOnDataDependentSymNode):
                side = truth_unless_empty(condition)
                # A side that failed halfway may have left its writes in autograd's graph.
                is_inside = len(self._open_conds) > self._state_conds
                if side is None or is_inside or self._calls_autograd:
                    raise
                self.move_to(place)
                note = self._note_on_nothing(place)
                flag = as_flag(condition)
                torch_symbols.assert_when_run(flag if side else flag.logical_not(), note)
                torch_symbols.expect(condition if side else torch.sym_not(condition))
                return run(side, *operands)
            if not isinstance(outcome, _Rejected):
                return outcome
            # A guard tells torch about the sizes, but would hold outside an open cond as well.
            if not is_on_size or any(self._open_conds):
                flag = as_flag(condition)
                torch_symbols.assert_when_run(
                    flag.logical_not() if outcome.side else flag, outcome.message
                )
                return run(not outcome.side, *operands)
            truth = bool(known_truth(condition))
        self.transcript.note_decision(key, truth)
        return run(truth, *operands)

    def _cond(
        self, condition: Any, run: Side, first: bool, operands: Sequence[Any], is_on_size: bool
    ) -> Any:
        """The branch's results, or the side that only raises."""
        branch, trials = Branch(operands, self.aliases, self.place), {}
        self._shared.append((self.place, branch.shared))
        outputs_of = functools.partial(self._outputs_of, self._cuts)
        for side in (first, not first):
            trial = self._record(branch, functools.partial(run, side), is_on_size)
            if isinstance(trial, ModelRaises):
                return _Rejected(side, str(trial))
            trials[side] = trial
        return branch.choose(condition, trials[True], trials[False], is_on_size, outputs_of)

    def _outputs_of(
        self, cuts: int, made: cond.Made, written: list[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        if not self._calls_autograd:
            return made.outputs
        return gradients.follow(made, gradients.CUT if self._cuts != cuts else None, written)

    def _record(self, branch: Branch, side: Side, is_on_size: bool) -> Trial | ModelRaises:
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
                    self.move_to(place)
                    raise ModelRaises(*error.args) from None
                raise
            self.move_to(place)
            return results

        self._open_conds.append(is_on_size)
        try:
            return branch.record(from_here, self._calls_autograd)
        finally:
            self._open_conds.pop()

    def call(
        self, model: torch.nn.Module, method: Callable[..., Any], kept: KeptState | None
    ) -> Any:
        """Runs a method of `model`, and leaves its new state in its buffers."""
        self._model, slots = model, state.slots_below(model)
        arguments = self._arguments.args, self._arguments.kwargs

        def watched(given: Any) -> Any:
            self._given = given
            with torch_symbols.knowing_small_constants(), self.calls:
                result = self.calls.current(method(*given[0], **given[1]))
            self.calls.replaced.clear()
            return result

        def bound() -> Any:
            return (
                gradients.call(watched, arguments) if self._calls_autograd else watched(arguments)
            )

        try:
            result = kept.call(self, bound) if kept else bound()
        except NotExportable:
            raise
        except Exception as error:
            raise self._origins.refusal(error, self.place) from error
        self.rely_on(result)
        self._leave_place()
        for place, shared in self._shared:
            if not all(each.equals(each.value) for each in shared):
                raise refusal(SHARED, place)
        self.aliases.require_current([result, arguments, [slot.value for slot in slots]])
        if (change := state.unexportable_change(slots, self.aliases)) is not None:
            name, reason = change
            raise refusal(reason, self._changed_at.get(name))
        return state.update_buffers(slots, result)
