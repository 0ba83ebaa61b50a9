"""What the translator computes with. Anything that is not `Varying` is the same in every row."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import torch

from torchshim._common.numpy_arrays import torch_dtype_name
from torchshim.data.refusal import NotNative, name_of
from torchshim.data.translation.nodes import Node, checked
from torchshim.data.views import overlap, strides_of

PYTHON_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}
ARRAYS = np.ndarray, torch.Tensor


@dataclasses.dataclass
class Memory:
    """The memory that a value shares with its views, for tracking writes."""

    is_own: bool  # made for this row, so that writing to it leaves the dataset as it is
    writes: int = 0


class Affine(NamedTuple):
    """`scale * row + offset`."""

    scale: int
    offset: int

    def bounds(self, rows: int) -> tuple[int, int]:
        first, last = self.offset, self.offset + self.scale * (rows - 1)
        return min(first, last), max(first, last)


class Varying:
    """A value that depends on the row.

    `example` is what the real operations give for the first row. Its type, dtype and shape are
    those of every row, and a batch for which they would not be is left to torch.
    """

    affine: Affine | None = None
    bounds: tuple[int, int] | None = None  # of a whole number or a bool, over all rows

    def __init__(self, example: Any, node: Node | None, memory: Memory | None = None) -> None:
        self.example, self._node, self.memory = example, node, memory or Memory(is_own=False)
        self._writes = self.memory.writes

    @property
    def node(self) -> Node:
        if self._writes != self.memory.writes:
            cause = "it uses a value after writing to another view of it"
            raise NotNative(cause, "Write `x = x + y` in the place of `x += y`.")
        self._node = self._node or self._read()
        return self._node

    def _read(self) -> Node:
        raise NotNative(f"it computes with a {name_of(self.example)}")

    def as_index(self) -> Node | None:
        """Its values as int64 if they come from lists, which may mix int with np.int64."""
        return None

    def lists(self) -> Node | None:
        """A node with one integer array of any length for each row, if it can be read so."""
        return None

    def with_range_of(self, other: Varying) -> Varying:
        self.affine, self.bounds = other.affine, other.bounds
        return self

    def strict(self) -> Varying:
        """This value with exact element types required, for calls that infer a dtype from them."""
        return Varying(self.example, self.node, self.memory).with_range_of(self)

    def as_floats(self) -> Node | None:
        """Its values as doubles if they come from lists, which may mix ints with floats."""
        return None

    def inspect(self) -> Any:
        """The example, for code that looks at its type or its size."""
        if self._node is None:  # only reading it shows whether the other rows are like it
            checked(self.node)
        return self.example

    def require_own(self) -> None:
        if not self.memory.is_own:
            raise NotNative(
                "it writes to the dataset's own memory",
                "Write `x = x + y` in the place of `x += y`, or copy the row first.",
            )
        reach, axes = 1, zip(map(abs, strides_of(self.example)), self.example.shape, strict=True)
        for stride, size in sorted(axis for axis in axes if axis[1] > 1):
            if stride < reach:
                raise NotNative("it writes to a view that repeats numbers", "Clone it first.")
            reach += stride * (size - 1)

    def overwrite(self, node: Node) -> None:
        self.memory.writes += 1
        self._node, self._writes, self.affine, self.bounds = node, self.memory.writes, None, None


def derived(example: Any, node: Node, *inputs: Varying) -> Varying:
    """The result of an operation, which may be a view of one of its inputs."""
    arrays = (each for each in inputs if isinstance(each.example, ARRAYS))
    shared = (a for a in arrays if isinstance(example, ARRAYS) and overlap(example, a.example))
    return Varying(example, node, next((each.memory for each in shared), Memory(is_own=True)))


def example_of(value: Any) -> Any:
    return value.example if isinstance(value, Varying) else value


def varies(value: Any) -> bool:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    return isinstance(value, Varying) or (isinstance(value, tuple) and any(map(varies, value)))


def innermost(example: Any) -> Any:
    """The first item of nested lists and tuples."""
    while type(example) in (list, tuple) and example:
        example = example[0]
    return example


def dtype_of(example: Any) -> torch.dtype:
    """The dtype of a batch of such rows."""
    example = innermost(example)
    if isinstance(example, torch.Tensor):
        return example.dtype
    if isinstance(example, (np.ndarray, np.generic)) and example.dtype.kind in "biufc":
        dtype: torch.dtype = getattr(torch, torch_dtype_name(example))  # type: ignore[arg-type]
        return dtype
    if type(example) not in PYTHON_NUMBERS:
        held = example.dtype if isinstance(example, np.ndarray) else name_of(example)
        raise NotNative(f"it computes with {held} values, which are not numbers")
    return PYTHON_NUMBERS[type(example)]


def shape_of(example: Any) -> tuple[int, ...]:
    if type(example) in (list, tuple):
        return len(example), *(shape_of(example[0]) if example else ())
    return tuple(getattr(example, "shape", ()))


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    if dtype == torch.bfloat16:
        raise NotNative("it computes with bfloat16 values", "Convert to bfloat16 last.")
    return np.dtype(str(dtype).removeprefix("torch."))


def is_integer(example: Any) -> bool:
    """Whether it is an integer scalar that can index one row."""
    if isinstance(example, torch.Tensor):
        return not example.ndim and example.dtype in (torch.int32, torch.int64)
    return type(example) is int or isinstance(example, np.integer)
