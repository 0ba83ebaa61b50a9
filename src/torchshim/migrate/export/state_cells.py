"""Holds an attribute's value in buffers of fixed shape, which is all that a program can update."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from torchshim._common.trees import leaves, map_leaves
from torchshim.migrate.export import numbers, state, tensor_list
from torchshim.migrate.export.internals import torch_symbols
from torchshim.migrate.export.state_layouts import (
    Array,
    Fixed,
    InputSize,
    Number,
    Rows,
    Settings,
    Sizes,
)

# Each call copies the whole buffer, so one whose size varies gets `_SMALL` bytes. If that is too
# little for `_USUAL` slices, it gets room for those, up to `_LARGE` bytes.
_SMALL, _LARGE, _USUAL = 2**18, 2**26, 256


class Buffer:
    """A new buffer of a module, under a name that is still free."""

    def __init__(self, owner: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
        self.name = name if name.isidentifier() else re.sub(r"\W+", "_", name).rstrip("_")
        while hasattr(owner, self.name):
            self.name += "_"
        owner.register_buffer(self.name, tensor)
        self._holder = state.holder_of(owner, self.name)

    def get(self) -> torch.Tensor:
        tensor: torch.Tensor = self._holder[self.name]
        return tensor

    def set(self, tensor: torch.Tensor) -> None:
        self._holder[self.name] = tensor


def _capacities(array: Array) -> dict[int, int]:
    """The buffer's length along each axis whose size varies."""
    free = {axis: size for axis, size in enumerate(array.shape) if not isinstance(size, Fixed)}
    fixed = math.prod(size.value for size in array.shape if isinstance(size, Fixed))
    unit = max(fixed, 1) * array.dtype.itemsize
    slices = max(_SMALL // unit, min(_USUAL, _LARGE // unit))
    share = round(slices ** (1 / max(len(free), 1)))
    return {
        axis: getattr(size, "most", None) or max(share, 8 * size.seen, 8)
        for axis, size in free.items()
    }


class _StoredArray:
    """A tensor stored at the start of an oversized buffer. Further buffers hold its sizes."""

    def __init__(self, owner: torch.nn.Module, name: str, array: Array) -> None:
        self._array, self._capacities = array, _capacities(array)
        sizes = enumerate(array.shape)
        shape = [n.value if isinstance(n, Fixed) else self._capacities[axis] for axis, n in sizes]
        zeros = torch.zeros(shape, dtype=array.dtype, device=array.device)
        self.buffer = Buffer(owner, name, zeros)
        self._lengths = {
            axis: Buffer(owner, f"{name}_size_{axis}", numbers.as_tensor(0))
            for axis, size in enumerate(array.shape)
            if isinstance(size, Number)
        }

    def limits(self, name: str) -> dict[int, str]:
        found = {}
        for axis, capacity in self._capacities.items():
            if not isinstance(size := self._array.shape[axis], InputSize):
                found[axis] = (
                    f"the program rejects a call that makes {name!r} longer than {capacity}, "
                    "as it keeps that in a buffer of fixed size"
                )
            elif size.most is None:
                found[axis] = (
                    f"the program rejects inputs where {size.name} is over {capacity}, "
                    "as it keeps its state in buffers of fixed size"
                )
        return found

    def load(self, sizes: Sizes) -> torch.Tensor:
        tensor = self.buffer.get()
        for axis, capacity in self._capacities.items():
            if isinstance(size := self._array.shape[axis], InputSize):
                length = sizes[size.name]
            else:
                length = self._lengths[axis].get().item()
                torch_symbols.expect(length >= 0)
                torch_symbols.expect(length <= capacity)
            tensor = tensor.index_select(axis, torch.arange(length, device=tensor.device))
        return tensor if self._capacities else tensor.clone()

    def store(self, tensor: torch.Tensor, name: str) -> None:
        """Stores with `index_copy`, so that too large a tensor fails even without the assert."""
        tensor, limits = tensor.detach(), self.limits(name)
        for axis, capacity in self._capacities.items():
            length = tensor.shape[axis]
            if axis in self._lengths:
                self._lengths[axis].set(numbers.as_tensor(length))
            if axis in limits:
                torch_symbols.assert_when_run(numbers.as_tensor(length) <= capacity, limits[axis])
            room = tensor.new_zeros(*tensor.shape[:axis], capacity, *tensor.shape[axis + 1 :])
            tensor = room.index_copy(axis, torch.arange(length, device=tensor.device), tensor)
        self.buffer.set(tensor if self._capacities else tensor.clone())

    def empty(self) -> torch.Tensor:
        return self.buffer.get()[:0]


def _parts(layout: Any, value: Any) -> Iterator[Any]:
    """The part of the value for each leaf of its layout."""
    if isinstance(layout, (dict, list, tuple)):
        for key in layout if isinstance(layout, dict) else range(len(layout)):
            yield from _parts(layout[key], value[key])
    else:
        yield value


class Cell:
    """The buffers for one attribute. A lone tensor or number gets the attribute's own name."""

    def __init__(
        self, slot: state.Slot, layout: Any, root: torch.nn.Module, classes: Mapping[str, Any]
    ) -> None:
        self._classes = classes
        self.layout, self.initial, self.name = layout, slot.value, slot.name
        owner = slot.owner if isinstance(slot.owner, torch.nn.Module) else root
        if owner is slot.owner and isinstance(layout, (Array, Rows, Number)):
            del slot.holder[slot.name]
        self._stores: list[Any] = []
        for name, leaf in leaves(layout, slot.name):
            if isinstance(leaf, (Array, Rows)):
                array = leaf.stacked if isinstance(leaf, Rows) else leaf
                store: Any = _StoredArray(owner, name, array)
            else:
                is_stored = isinstance(leaf, Number)
                store = Buffer(owner, name, numbers.as_tensor(leaf.kind())) if is_stored else None
            self._stores.append((leaf, store))
        self.holder = state.holder_of(slot.owner, slot.name)

    def notes(self) -> Iterator[str]:
        for _, store in self._stores:
            yield from store.limits(self.name).values() if isinstance(store, _StoredArray) else ()

    def input_sizes(self) -> Iterator[str]:
        """The names of the arguments' sizes that the value follows."""
        for leaf, _ in self._stores:
            for each in getattr(getattr(leaf, "stacked", leaf), "shape", [leaf]):
                yield from [each.name] if isinstance(each, InputSize) else ()

    def load(self, sizes: Sizes) -> Any:
        """A new value, from the buffers and the sizes of the call that stored it."""

        def value(leaf: Any, store: Any) -> Any:
            if isinstance(leaf, Rows):
                return tensor_list.TensorList(store.load(sizes), [])
            if isinstance(leaf, (Array, Number)):
                return store.load(sizes) if isinstance(leaf, Array) else store.get().item()
            if isinstance(leaf, Settings):
                made = object.__new__(self._classes[leaf.class_name])
                vars(made).update(copy.deepcopy(leaf.fields))
                return made
            return sizes[leaf.name] if isinstance(leaf, InputSize) else leaf.value

        values = (value(*each) for each in self._stores)
        return map_leaves(lambda _: next(values), self.layout)

    def store(self, value: Any) -> None:
        """Writes the value to the buffers. The attribute must first be reset to its buffer."""
        for (leaf, store), part in zip(self._stores, _parts(self.layout, value), strict=True):
            if isinstance(leaf, Rows):
                store.store(tensor_list.stacked(part, store.empty()), self.name)
            elif isinstance(leaf, Array):
                store.store(part, self.name)
            elif isinstance(leaf, Number):
                store.set(numbers.as_tensor(part))
