"""What a call changes in modules, objects and containers."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true, sym_eq

from torchshim._common.torch_internals import is_nn_module
from torchshim._common.trees import leaves, map_leaves
from torchshim.migrate.export.aliases import Aliases
from torchshim.migrate.export.numbers import SYMBOLIC
from torchshim.migrate.export.tensor_list import TensorList
from torchshim.migrate.torch_internals import memory_of, version_of

GENERATED = "torchshim_exported_model"
"""The `__module__` of the generated classes."""

_PLAIN = (int, float, complex, str, enum.Enum, torch.device, *SYMBOLIC)


def holder_of(owner: object, name: str) -> dict[str, Any]:
    """The dict that has an attribute. Writing there runs none of `nn.Module`'s checks and hooks."""
    attributes = vars(owner)
    groups = (attributes.get(group, ()) for group in ("_parameters", "_buffers", "_modules"))
    return next((group for group in groups if name in group), attributes)


def is_same(first: Any, second: Any) -> bool:
    """Whether the two are the same object, or plain values that are known to be equal."""
    if first is second:
        return True
    return (
        isinstance(first, _PLAIN) and isinstance(second, _PLAIN) and guard_or_false(first == second)
    )


class Contents:
    """What a value holds at this moment, through its containers."""

    def __init__(self, value: Any) -> None:
        self.value, self.leaves = value, dict(leaves(value))
        self._versions = self._current_versions()

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves.values() if isinstance(leaf, torch.Tensor)]

    def _current_versions(self) -> list[int]:
        return list(map(version_of, self.tensors))

    def equals(self, value: Any) -> bool:
        now = dict(leaves(value))
        return list(now) == list(self.leaves) and all(
            map(is_same, now.values(), self.leaves.values())
        )

    def has_written_tensors(self) -> bool:
        return self._current_versions() != self._versions

    def was_changed_in_place(self) -> bool:
        return not self.equals(self.value) or self.has_written_tensors()


class Slot(NamedTuple):
    """An attribute of a module or object, and what it held when it was looked at."""

    owner: object
    holder: dict[str, Any]
    name: str
    is_buffer: bool
    before: Contents

    @property
    def value(self) -> Any:
        return self.holder[self.name]

    def set(self, value: Any) -> None:
        self.holder[self.name] = value


@functools.cache
def _bookkeeping() -> frozenset[str]:
    return frozenset(vars(torch.nn.Module())) - {"training"}


def _is_own(owner: object) -> bool:
    return type(owner).__module__ == GENERATED or isinstance(owner, TensorList)


def is_object(value: object) -> bool:
    """Whether it is a module or object of the model's own, or a list that stands for one."""
    return _is_own(value) and not isinstance(value, enum.Enum)


def _own_slots(owner: object) -> Iterator[Slot]:
    attributes = vars(owner)
    for group in ("_parameters", "_buffers", "_modules") if is_nn_module(owner) else ():
        for name, value in attributes[group].items():
            yield Slot(owner, attributes[group], name, group == "_buffers", Contents(value))
    # What torch's own layers keep beside their tensors is only a cache.
    for name, value in attributes.items() if _is_own(owner) else ():
        if name not in _bookkeeping():
            yield Slot(owner, attributes, name, False, Contents(value))


def slots_below(*values: Any) -> list[Slot]:
    """The attributes of every module and script object that the values lead to."""
    slots: list[Slot] = []
    pending, seen = [leaf for _, leaf in leaves(values)], set()
    while pending:
        owner = pending.pop()
        if (is_object(owner) or is_nn_module(owner)) and id(vars(owner)) not in seen:
            seen.add(id(vars(owner)))
            slots += (own := list(_own_slots(owner)))
            pending += [leaf for slot in own for leaf in slot.before.leaves.values()]
    return slots


def is_alike(old: Any, new: Any) -> bool:
    """Whether a buffer can take the new value at any dynamic sizes."""
    if not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)):
        return False
    is_of_a_kind = (old.dim(), old.dtype, old.device) == (new.dim(), new.dtype, new.device)
    return is_of_a_kind and statically_known_true(sym_eq(old.shape, new.shape))


def _written_in_any_call(slots: list[Slot], rebound: list[Slot], aliases: Aliases) -> list[Slot]:
    """The slots whose tensor is changed in place, in this call or after it has moved to another."""
    written = [slot for slot in slots if slot.before.was_changed_in_place()]
    known, moved = set(map(id, written)), set(map(id, rebound))
    for target in written:  # The loop appends to this list.
        for slot in slots if id(target) in moved else ():
            is_source = any(aliases.may_share(target.value, old) for old in slot.before.tensors)
            if is_source and id(slot) not in known:
                known.add(id(slot))
                written.append(slot)
    return written


def _lost_sharing(
    slots: list[Slot], rebound: list[Slot], aliases: Aliases
) -> tuple[str, str] | None:
    """Finds a buffer that is set to a shared tensor which is also changed in place.

    The buffer gets a copy, and would miss that change. Returns its name and the reason.
    """
    written = set(map(id, _written_in_any_call(slots, rebound, aliases)))
    for slot in rebound if written else ():
        for other in slots:
            # Two names for one buffer may both be set to the same tensor.
            is_twin = other.value is slot.value and other.before.value is slot.before.value
            if is_twin or written.isdisjoint([id(slot), id(other)]):
                continue
            if any(aliases.may_share(slot.value, leaf) for _, leaf in leaves(other.value)):
                return slot.name, (
                    f"the model may set {slot.name!r} to the tensor of {other.name!r} and changes "
                    "that in place, but a program would give each its own copy"
                )
    return None


def unexportable_change(slots: list[Slot], aliases: Aliases) -> tuple[str, str] | None:
    """The name of an attribute whose change no exported program can make, and the reason."""
    limit = "but inside another model it can update only buffers, and only at the same shape"
    for slot in slots:
        if not slot.before.equals(slot.before.value):
            return slot.name, f"the model changes {slot.name!r}, {limit}"
    rebound = [slot for slot in slots if not slot.before.equals(slot.value)]
    for slot in rebound:
        if not (slot.is_buffer and is_alike(slot.before.value, slot.value)):
            hint = "if only the first call does that, make one before exporting"
            return slot.name, f"the model sets {slot.name!r}, {limit}; {hint}"
        for other in slots:
            shares = any(aliases.may_share(slot.before.value, x) for x in other.before.tensors)
            is_twin = other.value is slot.value and other.before.value is slot.before.value
            if shares and not is_twin:
                return (
                    slot.name,
                    f"the model sets {slot.name!r}, whose tensor is also {other.name!r}",
                )
    return _lost_sharing(slots, rebound, aliases)


def update_buffers(slots: list[Slot], result: Any) -> Any:
    """Copies each tensor that was put in a buffer's place into that buffer.

    The result and the other new values may be the old buffer or a view of it, so they are copied
    first. Returns the result.
    """
    rebound = [slot for slot in slots if slot.is_buffer and slot.value is not slot.before.value]

    memories = {memory_of(slot.before.value) for slot in rebound}

    def preserved(leaf: Any) -> Any:
        is_view = isinstance(leaf, torch.Tensor) and memory_of(leaf) in memories
        return leaf.clone() if is_view else leaf

    result, values = map_leaves(preserved, (result, [slot.value for slot in rebound]))
    for slot, value in zip(rebound, values, strict=True):
        slot.set(slot.before.value)
        slot.value.copy_(value.detach())
    return result
