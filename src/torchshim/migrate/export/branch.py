"""A branch that is decided when the program runs: an assert if one side raises, or else a cond.

Each side is first recorded apart from the program, which shows what it gives and changes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental import symbolic_shapes

from torchshim._common.trees import leaves, map_leaves
from torchshim.jit.source import SourceLocation
from torchshim.migrate.export import cond, numbers, writes
from torchshim.migrate.export.aliases import Aliases
from torchshim.migrate.export.internals import torch_symbols
from torchshim.migrate.export.refusal import BRANCH, Unsupported
from torchshim.migrate.export.state import Contents, is_same, slots_below

UNSET: Any = object()
"""What a side gives for a value that nothing reads after that side."""

Side = Callable[..., tuple[Any, ...]]
_TRACED = (torch.Tensor, *numbers.SYMBOLIC)
_KINDS = ((torch.Tensor,), (bool, torch.SymBool), (int, torch.SymInt), (float, torch.SymFloat))


class ModelRaises(Exception):
    """The archive's code reached one of its own `raise` statements."""


def known_truth(condition: Any) -> bool | None:
    """The condition's truth, or None if it depends on values. One on sizes adds a guard."""
    if isinstance(condition, torch.Tensor) and not torch_symbols.has_known_values(condition):
        return None
    truth = numbers.truth(condition)
    if symbolic_shapes.guard_or_false(truth):
        return True
    return None if symbolic_shapes.guard_or_true(truth) else False


def depends_on_sizes(condition: Any) -> bool:
    """Whether the condition depends only on sizes, and can go either way, counting size 1."""
    truth = None if isinstance(condition, torch.Tensor) else numbers.truth(condition)
    if not isinstance(truth, torch.SymBool) or symbolic_shapes.has_free_unbacked_symbols(truth):
        return False
    expression = truth.node.expr
    bounds = truth.node.shape_env.bound_sympy(expression)
    try:
        at_one = expression.subs(dict.fromkeys(expression.free_symbols, 1))
    except ArithmeticError:
        return True
    return not (bounds.is_singleton() and at_one == bounds.lower)


def truth_unless_empty(condition: Any) -> bool | None:
    truth = None if isinstance(condition, torch.Tensor) else numbers.truth(condition)
    if not isinstance(truth, torch.SymBool):
        return None
    return numbers.truth_unless_empty(truth.node.expr, truth.node.shape_env)


def as_flag(condition: Any) -> torch.Tensor:
    if not isinstance(condition, torch.Tensor):
        return numbers.as_tensor(numbers.truth(condition))
    return condition if condition.dtype == torch.bool else condition != 0


def _kind(leaf: Any) -> tuple[type, ...] | None:
    return next((kind for kind in _KINDS if isinstance(leaf, kind)), None)


def _is_weight(value: Any) -> bool:
    """Whether the tensor can be left out of a recording's declared inputs, and found when used.

    A tensor of one element cannot, because torch records `item()` only on a declared input.
    """
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    return not symbolic_shapes.free_symbols(value) and value.numel() > 1


class Trial(NamedTuple):
    """A side that has been recorded. `values` are its results, and what it leaves in each slot."""

    values: list[Any]
    recording: cond.Recording
    outputs: dict[tuple[int, str], torch.Tensor]  # the recording's output for each new leaf
    written: list[torch.Tensor]  # the outer tensors that it changed in place


class Branch:
    """Records the two sides of one branch, and joins them in a cond.

    `shared` collects the lists and dicts that the cond returns as copies, where TorchScript would
    return the same object. The run refuses the model if one of them changes later.
    """

    def __init__(
        self, operands: Sequence[Any], aliases: Aliases, place: SourceLocation | None
    ) -> None:
        self._operands, self._aliases, self._place = operands, aliases, place
        self.shared: list[Contents] = []
        self._slots = slots_below(*operands)
        self._outside = [*map(Contents, operands), *(slot.before for slot in self._slots)]
        found = {id(leaf): leaf for each in self._outside for leaf in each.leaves.values()}
        # A cond takes ints, but other numbers only as tensors.
        self._boxes = {
            id(each): numbers.as_tensor(each)
            for each in (*operands, *(slot.value for slot in self._slots))
            if isinstance(each, (torch.SymBool, torch.SymFloat))
        }
        self._found = {key: x for key, x in (found | self._boxes).items() if isinstance(x, _TRACED)}
        # To declare every weight in every branch would take quadratic time.
        given = set(map(id, operands))
        self._declared = [x for key, x in self._found.items() if key in given or not _is_weight(x)]

    def _values(self, side: Side) -> list[Any]:
        unboxed = {key: box.item() for key, box in self._boxes.items()}
        try:
            for slot in self._slots:
                slot.set(unboxed.get(id(slot.value), slot.value))
            results = side(*(unboxed.get(id(x), x) for x in self._operands))
            return [*results, *(slot.value for slot in self._slots)]
        finally:
            for slot in self._slots:
                slot.set(slot.before.value)

    def record(self, side: Side, calls_autograd: bool) -> Trial | ModelRaises:
        values: list[Any] = []
        outputs: dict[tuple[int, str], torch.Tensor] = {}

        def run() -> list[torch.Tensor]:
            values.extend(self._values(side))
            for index, value in enumerate(values):
                for path, leaf in leaves(value):
                    if isinstance(leaf, _TRACED) and id(leaf) not in self._found:
                        outputs[index, path] = _output(leaf, leaf)
            return list(outputs.values())

        outcome: Trial | ModelRaises
        watch = writes.Watch(self._found.values(), calls_autograd)
        try:
            recording = cond.Recording(run, self._declared)
            written = watch.written(recording.reads(), recording.running_statistics())
            outcome = Trial(values, recording, outputs, written)
        except ModelRaises as raised:
            watch.written([], [])
            outcome = raised
        if not all(each.equals(each.value) for each in self._outside):
            raise Unsupported(f"{BRANCH} changes a list or dict in place")
        return outcome

    def _as_side(
        self, trial: Trial, open_leaves: dict[tuple[int, str], Any], written: list[torch.Tensor]
    ) -> cond.Side:
        """Completes a side, so that it returns a tensor for each of `open_leaves`.

        Leaves that the side did not compute are constants or outer values. After those outputs, it
        returns the tensors that either side has `written` to.
        """
        indices = {index for index, _ in open_leaves}
        given = {(i, path): leaf for i in indices for path, leaf in leaves(trial.values[i])}
        missing = [key for key in open_leaves if key not in trial.outputs]
        if open_leaves and not missing and not written:
            return cond.Side([trial.recording], [trial.outputs[key] for key in open_leaves])

        def fill() -> list[torch.Tensor]:
            tensors = [_output(given.get(key, UNSET), open_leaves[key]) for key in missing]
            return [*tensors, *(_output(x, x) for x in written)] or [numbers.as_tensor(True)]

        rest = cond.Recording(fill, self._declared)
        outputs = trial.outputs | dict(zip(missing, rest.outputs, strict=False))
        tensors = [*(outputs[key] for key in open_leaves), *rest.outputs[len(missing) :]]
        passed_on = [given.get(key) for key in missing]
        writes.require_apart(trial.written, [*trial.recording.reads(), *passed_on])
        return cond.Side([trial.recording, rest], tensors, trial.written)

    def choose(
        self,
        condition: Any,
        first: Trial,
        second: Trial,
        same_shapes: bool,
        outputs_of: Callable[[cond.Made, list[torch.Tensor]], Sequence[torch.Tensor]],
    ) -> Any:
        """Adds the cond to the program, and returns the branch's results.

        `outputs_of` is also told which tensors the sides have written to.
        """
        pairs = enumerate(zip(first.values, second.values, strict=True))
        differing = {index: (ours, theirs) for index, (ours, theirs) in pairs if ours is not theirs}
        open_leaves = {
            (index, path): leaf
            for index, pair in differing.items()
            for path, leaf in _differences(*pair).items()
        }
        written = list({id(x): x for x in first.written + second.written}.values())
        sides = [self._as_side(trial, open_leaves, written) for trial in (first, second)]
        for ours, theirs in zip(*(side.outputs for side in sides), strict=True):
            _require_alike(ours, theirs, same_shapes)
        outputs = outputs_of(cond.cond(flag := as_flag(condition), *sides), written)
        if written:
            writes.copy_back(flag, written, outputs[len(open_leaves) :], first.written)
        elif not open_leaves:  # Torch would remove an unused cond, and any asserts in it.
            torch_symbols.assert_when_run(outputs[0], "")
        chosen = {
            key: output if isinstance(like, torch.Tensor) else output.item()
            for (key, like), output in zip(open_leaves.items(), outputs, strict=False)
        }
        values = list(first.values)
        for index, pair in differing.items():
            value = _either(*pair)
            parts = (chosen.get((index, path), leaf) for path, leaf in leaves(value))
            values[index] = _with_leaves(value, parts)
        self._note_sharing(differing, chosen, values)
        count = len(values) - len(self._slots)
        for slot, value in zip(self._slots, values[count:], strict=True):
            slot.set(value)
        return tuple(values[:count])

    def _note_sharing(
        self, differing: dict[int, Any], chosen: dict[tuple[int, str], Any], merged: list[Any]
    ) -> None:
        """Records sharing that the cond loses: a side may return an operand, or a tensor twice."""
        given = [
            {(i, path): leaf for i, pair in differing.items() for path, leaf in leaves(pair[side])}
            for side in (0, 1)
        ]
        tensors = {key: x for key, x in chosen.items() if isinstance(x, torch.Tensor)}
        choices = ((x, given[0].get(key), given[1].get(key)) for key, x in tensors.items())
        self._aliases.note_cond(choices, self._place)
        for index, pair in differing.items():
            containers = [value for value in pair if isinstance(value, (list, dict))]
            for each in self._outside if containers else ():
                if any(each.value is value for value in containers):
                    self.shared += map(Contents, [merged[index], each.value])


def _require_alike(first: torch.Tensor, second: torch.Tensor, same_shapes: bool) -> None:
    if (first.dim(), first.dtype, first.device) != (second.dim(), second.dtype, second.device):
        raise Unsupported(f"the sides of {BRANCH} give tensors of another rank, dtype or device")
    if same_shapes and not symbolic_shapes.statically_known_true(
        symbolic_shapes.sym_eq(first.shape, second.shape)
    ):
        raise Unsupported("the sides of a branch on a size give tensors of different shapes")


def _with_leaves(value: Any, parts: Iterator[Any]) -> Any:
    return map_leaves(lambda _: next(parts), value)


def _either(first: Any, second: Any) -> Any:
    return second if first is UNSET else first


def _differences(first: Any, second: Any) -> dict[str, Any]:
    """The leaves that the cond must choose, by their paths, each as one of the sides gives it."""
    ours, theirs = dict(leaves(_either(first, second))), dict(leaves(_either(second, first)))
    if list(ours) != list(theirs):
        raise Unsupported(f"the sides of {BRANCH} give containers with different items")
    is_one_sided = first is UNSET or second is UNSET
    found = {}
    for path, leaf in ours.items():
        other = theirs[path]
        if isinstance(leaf, _TRACED) or isinstance(other, _TRACED):
            is_settled = leaf is other and not is_one_sided
        else:
            is_settled = is_same(leaf, other)
        if is_settled:
            continue
        if _kind(leaf) is None or _kind(leaf) != _kind(other):
            raise Unsupported(f"{BRANCH} can choose only between two tensors or two numbers")
        found[path] = leaf
    return found


def _output(leaf: Any, like: Any) -> torch.Tensor:
    if leaf is UNSET and isinstance(like, torch.Tensor):
        # A size that the other side computes from values is not known here.
        shape = [2 if symbolic_shapes.has_free_unbacked_symbols(n) else n for n in like.shape]
        return torch.zeros(shape, dtype=like.dtype, device=like.device)
    if leaf is UNSET:
        return numbers.as_tensor(next(kind[0]() for kind in _KINDS if isinstance(like, kind)))
    if not isinstance(leaf, torch.Tensor):
        return numbers.as_tensor(leaf)
    # torch.cond takes neither an operand as a result, nor results whose strides differ.
    return leaf.clone(memory_format=torch.contiguous_format)
