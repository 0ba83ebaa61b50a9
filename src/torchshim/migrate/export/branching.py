"""A branch that a tensor's values decide: a runtime assert if one side raises, or else a cond.

Both sides are first traced apart from the program, to learn what they give and change.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental import symbolic_shapes

from torchshim import _torch
from torchshim._trees import leaves, map_leaves
from torchshim.migrate.export import numbers
from torchshim.migrate.export.cond import cond
from torchshim.migrate.export.refusal import Unsupported
from torchshim.migrate.export.state import Contents, is_same, slots_below

UNSET: Any = object()
"""What a side gives for a value that nothing reads after that side."""

Side = Callable[..., tuple[Any, ...]]
_TRACED = (torch.Tensor, *numbers.SYMBOLIC)
_KINDS = ((torch.Tensor,), (bool, torch.SymBool), (int, torch.SymInt), (float, torch.SymFloat))
_BRANCH = "a branch on a tensor's values"


class ModelRaises(Exception):
    """The archive's code reached one of its own `raise` statements."""


def known_truth(condition: Any) -> bool | None:
    """None if it depends on a tensor's values. One that depends on sizes becomes a guard."""
    if isinstance(condition, torch.Tensor) and not _torch.has_known_values(condition):
        return None
    truth = numbers.truth(condition)
    if symbolic_shapes.guard_or_false(truth):
        return True
    return None if symbolic_shapes.guard_or_true(truth) else False


def _as_flag(condition: Any) -> torch.Tensor:
    if not isinstance(condition, torch.Tensor):
        return numbers.as_tensor(numbers.truth(condition))
    return condition if condition.dtype == torch.bool else condition != 0


def _kind(leaf: Any) -> tuple[type, ...] | None:
    return next((kind for kind in _KINDS if isinstance(leaf, kind)), None)


class Branch:
    """`shared` gains what the results would share memory with in TorchScript, but here do not."""

    def __init__(self, operands: Sequence[Any], shared: list[Contents]) -> None:
        self._operands, self._shared = operands, shared
        self._slots = slots_below(*operands)
        self._outside = [*map(Contents, operands), *(slot.before for slot in self._slots)]
        found = {id(leaf): leaf for each in self._outside for leaf in each.leaves.values()}
        # A cond takes ints, but other numbers only as tensors.
        self._boxes = {
            id(each): numbers.as_tensor(each)
            for each in operands
            if isinstance(each, (torch.SymBool, torch.SymFloat))
        }
        self._traced = [x for x in (found | self._boxes).values() if isinstance(x, _TRACED)]

    def _values(self, side: Side) -> list[Any]:
        """A side's results, followed by what it would leave in each slot."""
        operands = [
            self._boxes[id(x)].item() if id(x) in self._boxes else x for x in self._operands
        ]
        try:
            return [*side(*operands), *(slot.value for slot in self._slots)]
        finally:
            for slot in self._slots:
                slot.set(slot.before.value)

    def _try(self, side: Side) -> list[Any] | ModelRaises:
        values: list[Any] = []
        try:
            _torch.traced_apart(lambda: values.extend(self._values(side)), self._traced)
        except ModelRaises as raised:
            return raised
        return values

    def take(self, condition: Any, then: Side, otherwise: Side) -> tuple[Any, ...]:
        flag, first, second = _as_flag(condition), self._try(then), self._try(otherwise)
        if any(each.was_changed_in_place() for each in self._outside):
            raise Unsupported(f"{_BRANCH} changes a tensor, list or dict in place")
        if isinstance(first, ModelRaises):
            _torch.assert_when_run(flag.logical_not(), str(first))
            return otherwise(*self._operands)
        if isinstance(second, ModelRaises):
            _torch.assert_when_run(flag, str(second))
            return then(*self._operands)
        values = self._choose(flag, then, otherwise, first, second)
        count = len(values) - len(self._slots)
        for slot, value in zip(self._slots, values[count:], strict=True):
            slot.set(value)
        return tuple(values[:count])

    def _choose(
        self, flag: torch.Tensor, then: Side, otherwise: Side, first: list[Any], second: list[Any]
    ) -> list[Any]:
        """`first` and `second` are the values of the two sides when they were tried."""
        differing = [index for index, value in enumerate(first) if value is not second[index]]
        open_leaves = {
            (index, path): leaf
            for index in differing
            for path, leaf in _differences(first[index], second[index]).items()
        }

        def tensors_of(side: Side) -> tuple[torch.Tensor, ...]:
            values = self._values(side)
            given = {(i, path): leaf for i in differing for path, leaf in leaves(values[i])}
            tensors = [_output(given.get(key, UNSET), like) for key, like in open_leaves.items()]
            return tuple(tensors or [numbers.as_tensor(True)])

        outputs = cond(flag, lambda: tensors_of(then), lambda: tensors_of(otherwise), self._traced)
        if not open_leaves:  # The sides may hold asserts, which go with a cond that nothing reads.
            _torch.assert_when_run(outputs[0], "")
        chosen = {
            key: output if isinstance(like, torch.Tensor) else output.item()
            for (key, like), output in zip(open_leaves.items(), outputs, strict=False)
        }
        values = list(first)
        for index in differing:
            value = _either(first[index], second[index])
            parts = (chosen.get((index, path), leaf) for path, leaf in leaves(value))
            values[index] = _with_leaves(value, parts)
        for given in (first, second):
            self._note_sharing({index: given[index] for index in differing}, values)
        return values

    def _note_sharing(self, given: dict[int, Any], merged: list[Any]) -> None:
        """A cond gives copies, where a side may give an operand, or one tensor twice."""
        tensors = {
            index: [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
            for index, value in given.items()
        }
        inner = [tensor for each in tensors.values() for tensor in each]
        outer = [each for each in self._traced if isinstance(each, torch.Tensor)]
        for index, value in given.items():
            own = tensors[index]
            sources: list[Any] = [a for a in outer if any(_torch.are_aliases(a, b) for b in own)]
            if isinstance(value, (list, dict)):
                sources += [each.value for each in self._outside if each.value is value]
            is_repeated = any(sum(_torch.are_aliases(a, b) for a in inner) > 1 for b in own)
            if sources or is_repeated:
                self._shared += map(Contents, [merged[index], *sources])


def _with_leaves(value: Any, parts: Iterator[Any]) -> Any:
    return map_leaves(lambda _: next(parts), value)


def _either(first: Any, second: Any) -> Any:
    return second if first is UNSET else first


def _differences(first: Any, second: Any) -> dict[str, Any]:
    """The leaves that the cond must choose, by their paths, each as one of the sides gives it."""
    ours, theirs = dict(leaves(_either(first, second))), dict(leaves(_either(second, first)))
    if list(ours) != list(theirs):
        raise Unsupported(f"the sides of {_BRANCH} give containers with different items")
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
            raise Unsupported(f"{_BRANCH} can choose only between two tensors or two numbers")
        found[path] = leaf
    return found


def _output(leaf: Any, like: Any) -> torch.Tensor:
    if leaf is UNSET and isinstance(like, torch.Tensor):
        return torch.zeros(like.shape, dtype=like.dtype, device=like.device)
    if leaf is UNSET:
        return numbers.as_tensor(next(kind[0]() for kind in _KINDS if isinstance(like, kind)))
    if not isinstance(leaf, torch.Tensor):
        return numbers.as_tensor(leaf)
    # torch.cond takes neither an operand as a result, nor results whose strides differ.
    return leaf.clone(memory_format=torch.contiguous_format)
