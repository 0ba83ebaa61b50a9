"""A subscript of a tensor, and the rules for adding one more operator to it."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from torchshim.migrate.decompile.analyses.index_kinds import holds_positions
from torchshim.migrate.decompile.ir import Op, Var
from torchshim.migrate.decompile.ir_edits import identity

_VIEWS = ("aten::slice", "aten::select", "aten::unsqueeze")
_END = 2**63 - 1
_MOST_DIMENSIONS = 8


Item = Any
"""What stands between two commas: a `Var`, a slice of them, None or an ellipsis."""
ALL, NEW = slice(None), None


def _keeps_dimension(item: Item) -> bool:
    return not isinstance(item, Var) or item.type.kind == "Tensor"


def _view_item(op: Op) -> Item:
    if op.kind != "aten::slice":
        return op.inputs[2] if op.kind == "aten::select" else NEW
    pairs = zip(op.inputs[2:], (0, _END, 1), strict=True)
    return slice(*(None if v.equals(None) or v.equals(default) else v for v, default in pairs))


def _placed(items: tuple[Item, ...], dim: int, item: Item) -> tuple[Item, ...] | None:
    """Adds `item` at dimension `dim` of the items' result. None if one subscript cannot do both."""
    positions = [index for index, each in enumerate(items) if _keeps_dimension(each)]
    if dim >= len(positions):
        return (*items, *[ALL] * (dim - len(positions)), item)
    before, (present, *after) = items[: positions[dim]], items[positions[dim] :]
    if item == NEW:
        return (*before, NEW, present, *after)
    if ALL not in (item, present):
        return None
    return (*before, present if item == ALL else item, *after)


def is_view(op: Op) -> bool:
    """Whether it takes a view that a subscript can write."""
    if op.kind not in _VIEWS or op.inputs[0].type.kind != "Tensor":
        return False
    dim = op.inputs[1].constant
    return type(dim) is int and abs(dim) <= _MOST_DIMENSIONS


class Subscript(NamedTuple):
    """`base[*front, ..., *reversed(back)]`, which does the work of the operators in `parts`."""

    base: Var
    front: tuple[Item, ...] = ()
    back: tuple[Item, ...] = ()
    parts: tuple[Op, ...] = ()

    def viewed(self, op: Op) -> Subscript | None:
        dim = op.inputs[1].constant
        near, far = (self.front, self.back) if dim >= 0 else (self.back, self.front)
        # The rank is unknown, so an item counted from the other end might be for the same
        # dimension.
        if any(map(_keeps_dimension, far)):
            return None
        placed = _placed(near, dim if dim >= 0 else -1 - dim, _view_item(op))
        if placed is None:
            return None
        front, back = (placed, far) if dim >= 0 else (far, placed)
        return Subscript(self.base, front, back, (*self.parts, op))

    def indexed(self, op: Op, indices: list[Var]) -> Subscript | None:
        """Adds tensor indices to the subscript. None among them stands for a whole dimension."""
        front: tuple[Item, ...] | None = self.front
        for dim, index in enumerate(indices):
            if front is not None and not index.equals(None):
                front = _placed(front, dim, index)
        if front is None or self.back:
            return None
        # A mask may span several dimensions, which would shift the items after it.
        unsure = [index for index in indices if not (index.equals(None) or holds_positions(index))]
        if unsure:
            while front[-1] == ALL:
                front = front[:-1]
            rest = itertools.dropwhile(lambda item: item is not unsure[0], front)
            if any(item != ALL and item not in indices for item in rest):
                return None
        return Subscript(self.base, front, (), (*self.parts, op))

    def numbered(self) -> tuple[tuple[Item, ...], list[Var]]:
        """The items and the inputs of an `Indexing`."""
        inputs = [self.base]

        def number(item: Item) -> Item:
            if isinstance(item, slice):
                return slice(*map(number, (item.start, item.stop, item.step)))
            inputs.extend([item] if isinstance(item, Var) else [])
            return len(inputs) - 1 if isinstance(item, Var) else item

        items = [*self.front, *([..., *reversed(self.back)] if self.back else [])]
        return tuple(map(number, items)), inputs

    @property
    def takes_all(self) -> bool:
        return all(item == ALL for item in self.front + self.back)

    def is_same(self, other: Subscript) -> bool:
        (items, mine), (others, theirs) = self.numbered(), other.numbered()
        return items == others and [*map(identity, mine)] == [*map(identity, theirs)]
