"""A subscript of a tensor, and the rules for adding one more operator to it."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from torchshim.migrate.decompile.editing import identity
from torchshim.migrate.decompile.ir import Op, Var
from torchshim.migrate.decompile.passes.index_kinds import holds_positions

_VIEWS = ("aten::slice", "aten::select", "aten::unsqueeze")
_END = 2**63 - 1
_MOST_DIMENSIONS = 8


class Item(NamedTuple):
    """What stands between two commas. Each `{}` in `text` is one of `inputs`."""

    text: str
    inputs: tuple[Var, ...] = ()
    keeps_dimension: bool = True


ALL, NEW = Item(":"), Item("None")


def _view_item(op: Op) -> Item:
    if op.kind == "aten::unsqueeze":
        return NEW
    if op.kind == "aten::select":
        return Item("{}", (op.inputs[2],), keeps_dimension=False)
    bounds = [
        None if var.equals(None) or var.equals(default) else var
        for var, default in zip(op.inputs[2:], (0, _END, 1), strict=True)
    ]
    text = ":".join("{}" if var else "" for var in bounds[: 3 if bounds[2] else 2])
    return Item(text, tuple(var for var in bounds if var))


def _placed(items: tuple[Item, ...], dim: int, item: Item) -> tuple[Item, ...] | None:
    """The items, with `item` applied to that dimension of what they give."""
    positions = [index for index, each in enumerate(items) if each.keeps_dimension]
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
        # Counted from the other end, it might be a dimension that already has an item.
        if any(item.keeps_dimension for item in far):
            return None
        placed = _placed(near, dim if dim >= 0 else -1 - dim, _view_item(op))
        if placed is None:
            return None
        front, back = (placed, far) if dim >= 0 else (far, placed)
        return Subscript(self.base, front, back, (*self.parts, op))

    def indexed(self, op: Op, indices: list[Var]) -> Subscript | None:
        """With tensors as indices, where None stands for a whole dimension."""
        front: tuple[Item, ...] | None = self.front
        for dim, index in enumerate(indices):
            if front is not None and not index.equals(None):
                front = _placed(front, dim, Item("{}", (index,)))
        if front is None or self.back:
            return None
        # After a mask of several dimensions, Python counts on from the last of them.
        unsure = [index for index in indices if not (index.equals(None) or holds_positions(index))]
        if unsure:
            while front[-1] == ALL:
                front = front[:-1]
            rest = itertools.dropwhile(lambda item: item.inputs != (unsure[0],), front)
            if any(item != ALL and not set(item.inputs) & set(indices) for item in rest):
                return None
        return Subscript(self.base, front, (), (*self.parts, op))

    @property
    def _items(self) -> list[Item]:
        return [*self.front, *([Item("..."), *reversed(self.back)] if self.back else [])]

    @property
    def inputs(self) -> list[Var]:
        return [self.base, *(var for item in self._items for var in item.inputs)]

    @property
    def template(self) -> str:
        text = ", ".join(item.text for item in self._items)
        return f"_0[{text}]".format(*(f"_{number}" for number in range(1, len(self.inputs))))

    @property
    def takes_all(self) -> bool:
        return all(item == ALL for item in self.front + self.back)

    def is_same(self, other: Subscript) -> bool:
        mine, theirs = (list(map(identity, each.inputs)) for each in (self, other))
        return self.template == other.template and mine == theirs
