"""The graph of operations on a batch. The first axis of each value is the batch axis."""

from __future__ import annotations

import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchshim._common.numpy_arrays import Array
from torchshim.data.columns import Column, ColumnReader
from torchshim.data.dataset_snapshot import DatasetSnapshot
from torchshim.data.program import Source
from torchshim.data.refusal import Line

current_line = contextvars.ContextVar[Line | None]("current_line", default=None)
"""The line that is being translated, for an explanation."""
fallible = contextvars.ContextVar[list["Node"]]("fallible")
"""The nodes that stand for code which may raise an error. They run even if no field needs them."""


@dataclasses.dataclass(eq=False, kw_only=True)
class Node:
    is_tensor: bool = True
    is_view: bool = False  # of its first argument
    is_constant: bool = False  # it reads memory that never changes
    line: Line | None = dataclasses.field(default_factory=current_line.get)

    def step(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """A function and its arguments, which are nodes or constants."""
        raise NotImplementedError


ROWS = Node(is_tensor=False)
DRAWS = Node(is_tensor=False)


@dataclasses.dataclass(eq=False)
class Call(Node):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    in_place: Callable[..., Any] | None = None  # does the same to its first argument's memory

    def step(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return self.function, self.arguments


def by_torch(function: Callable[..., Any], *arguments: Any, is_view: bool = False) -> Call:
    return Call(function, arguments, is_view=is_view)


def by_numpy(function: Callable[..., Any], *arguments: Any, is_view: bool = False) -> Call:
    return Call(function, arguments, is_tensor=False, is_view=is_view)


def checked(node: Node) -> Node:
    fallible.get().append(node)
    return node


class ColumnSource(Source):
    """Gathers the rows that it is given, counted through all of the column's parts."""

    def __init__(self, column: Column) -> None:
        self._column, self._reader = column, ColumnReader([column], sum(map(len, column.parts)))

    def __call__(self, *arguments: Any) -> Any:
        return self._reader.read(arguments[0].tobytes())[0]

    def copied(self, snapshot: DatasetSnapshot) -> ColumnSource:
        return ColumnSource(self._column.copied(snapshot))


@dataclasses.dataclass(eq=False)
class Take(Node):
    """Rows of a view of the dataset's memory, which the shim gathers and may convert."""

    column: Any
    index: Node  # int64, in NumPy
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        if self.index is not ROWS:
            checked(self)

    def step(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return ColumnSource(Column((self.column,), None, self.dtype)), (self.index,)


def _undoes(node: Node, function: object) -> Node | None:
    return node.arguments[0] if isinstance(node, Call) and node.function is function else None


def as_tensor(node: Node) -> Node:
    if node.is_tensor:
        return node
    return _undoes(node, torch.Tensor.numpy) or by_torch(torch.from_numpy, node, is_view=True)


def as_numpy(node: Node) -> Node:
    if not node.is_tensor:
        return node
    return _undoes(node, torch.from_numpy) or by_numpy(torch.Tensor.numpy, node, is_view=True)


def _with_row_shape(batch: Any, shape: tuple[int, ...]) -> Any:
    return batch.reshape((len(batch), *shape))


def reshaped(node: Node, shape: tuple[int, ...]) -> Node:
    """Reshapes each row to `shape`."""
    return Call(_with_row_shape, (node, shape), is_tensor=node.is_tensor, is_view=True)


def _regrouped(batch: Any, shape: tuple[int, ...]) -> Any:
    return batch.reshape((-1, *shape, *batch.shape[1:]))


def regrouped(node: Node, shape: tuple[int, ...]) -> Node:
    """Undoes the flattening of indices: groups the values read into rows of leading `shape`."""
    return Call(_regrouped, (node, shape), is_tensor=node.is_tensor, is_view=True)


def _repeated(row: torch.Tensor, rows: Array) -> torch.Tensor:
    return row.expand(len(rows), *row.shape).clone(memory_format=torch.contiguous_format)


def repeated(row: Any) -> Node:
    """A constant array or tensor in every row."""
    row = row.clone() if isinstance(row, torch.Tensor) else torch.from_numpy(np.array(row))
    return by_torch(_repeated, row, ROWS)


def _in_range(batch: Array, low: Any, high: Any) -> Array:
    # As Python numbers, which compare exactly. NaN fails both tests.
    if batch.size and not (low <= batch.min().item() and batch.max().item() <= high):
        raise ValueError("a number is out of range")
    return batch


def in_range(node: Node, low: Any, high: Any) -> Node:
    """Passes the values on, but fails for a batch with one outside the range from low to high."""
    return checked(by_numpy(_in_range, as_numpy(node), low, high, is_view=True))
