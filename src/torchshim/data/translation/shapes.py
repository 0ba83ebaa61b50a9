"""Operations that only move numbers: reshapes, transposes, slices, joins and assignments.

Each is run once on an array of positions, and the result says where every number comes from.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torchshim._common.numpy_arrays import Array
from torchshim.data.refusal import NotNative
from torchshim.data.translation.casts import cast, cast_exactly, numbers_in
from torchshim.data.translation.nodes import (
    Node,
    Take,
    as_numpy,
    as_tensor,
    by_torch,
    checked,
    in_range,
    repeated,
    reshaped,
)
from torchshim.data.translation.trace import Trace
from torchshim.data.translation.values import (
    ARRAYS,
    Varying,
    derived,
    dtype_of,
    is_integer,
    shape_of,
)
from torchshim.data.views import address_of, strides_of, view_of

_MAX_POSITIONS = 1 << 22
_MAX_COPIED_ITEMS = 1 << 16  # per row; above this, copying outweighs the per-row cost of Python


def _positions(example: Any, first: int = 0) -> Any:
    """An `arange` from `first`, with the example's shape and library."""
    shape = shape_of(example)
    if (size := math.prod(shape)) > _MAX_POSITIONS:
        raise NotNative("it reshapes a very large row", "Store the rows in their final shape.")
    positions = np.arange(first, first + size).reshape(shape)
    return torch.from_numpy(positions) if isinstance(example, torch.Tensor) else positions


def _as_view(moved: Array, positions: Array) -> tuple[int, list[int]] | None:
    """The offset and strides, in items, that give `moved` as a view of the row, or None."""
    if moved.size == 1:
        return int(moved.flat[0]), [0] * moved.ndim
    if not (moved.size and np.may_share_memory(moved, positions)):
        is_in_order = moved.size and np.array_equal(moved.ravel(), positions.ravel())
        return (
            (0, [math.prod(moved.shape[i + 1 :]) for i in range(moved.ndim)])
            if is_in_order
            else None
        )
    strides = [s // 8 * (n > 1) for n, s in zip(moved.shape, moved.strides, strict=True)]
    return (address_of(moved) - address_of(positions)) // 8, strides


def _of_column(column: Any, shape: tuple[int, ...], offset: int, strides: list[int]) -> Any:
    """The same view of each row of the dataset's own memory, or None if strides cannot give it."""
    sizes, steps = list[int](), list[int]()
    for size, step in zip(column.shape[1:], strides_of(column)[1:], strict=True):
        if steps and steps[-1] == size * step:  # the two axes can be merged
            sizes[-1], steps[-1] = sizes[-1] * size, step
        elif size > 1:
            sizes, steps = [*sizes, size], [*steps, step]
    sizes, steps = sizes or [1], steps or [0]
    corners = np.array(np.unravel_index([offset, *(offset + s for s in strides)], sizes)).T
    first, moves = corners[0], corners[1:] - corners[0]
    reaches = moves * (np.array(shape, np.int64) - 1)[:, None]
    low, high = first + np.minimum(reaches, 0).sum(0), first + np.maximum(reaches, 0).sum(0)
    in_bytes = (moves @ steps).tolist()
    is_backwards = isinstance(column, torch.Tensor) and min(in_bytes, default=0) < 0
    if (low < 0).any() or (high >= sizes).any() or is_backwards:
        return None
    in_bytes = [strides_of(column)[0], *in_bytes]
    return view_of(column, (len(column), *shape), in_bytes, int(first @ steps))


def _strided(batch: torch.Tensor, shape: Any, offset: int, strides: Any, size: int) -> torch.Tensor:
    batch = batch.contiguous()
    first = int(batch.storage_offset()) + offset
    return batch.as_strided((len(batch), *shape), (size, *strides), first)


def _picked(batch: torch.Tensor, positions: torch.Tensor, shape: Any) -> torch.Tensor:
    return batch.reshape(len(batch), -1).index_select(1, positions).view(len(batch), *shape)


def _moved(node: Node, positions: Array, moved: Array) -> Node:
    if (view := _as_view(moved, positions)) is not None:
        if isinstance(node, Take):
            column = _of_column(node.column, moved.shape, *view)
            if column is not None:
                return dataclasses.replace(node, column=column)
        if moved.size == positions.size and np.array_equal(moved.ravel(), positions.ravel()):
            return node if moved.shape == positions.shape else reshaped(node, moved.shape)
        if min(view[1], default=0) >= 0:
            arguments = as_tensor(node), moved.shape, *view, positions.size
            return by_torch(_strided, *arguments, is_view=True)
    _require_small(moved.size)
    order = torch.from_numpy(moved.flatten())
    return by_torch(_picked, as_tensor(node), order, moved.shape, is_view=False)


def rearranged(move: Callable[[Any], Any], value: Varying) -> Any:
    """The result of a function that only picks or moves the numbers of an array or a tensor."""
    example, dtype = move(value.example), dtype_of(value.example)
    positions = _positions(value.example)

    def result(example: Any, moved: Any) -> Varying:
        if dtype_of(example) != dtype or shape_of(example) != shape_of(moved):
            raise NotNative("it reads numbers as another dtype")
        node = _moved(value.node, np.asarray(positions), np.asarray(moved))
        return derived(example, node, value)

    if isinstance(example, (list, tuple)):
        return tuple(map(result, example, move(positions)))
    return result(example, move(positions))


def _flat_join(*batches: torch.Tensor) -> torch.Tensor:
    return torch.cat([batch.reshape(len(batch), -1) for batch in batches], 1)


def _require_small(size: int) -> None:
    if size > _MAX_COPIED_ITEMS:
        raise NotNative(
            "it copies large rows, which torch does as quickly one by one",
            "Store the rows in their final form, or use workers.",
        )


def join_flat(nodes: Sequence[Node], shape: tuple[int, ...]) -> Node:
    """Concatenates each row's flattened values from all nodes, and reshapes them to `shape`."""
    _require_small(math.prod(shape) * (len(nodes) > 1))
    whole = nodes[0] if len(nodes) == 1 else by_torch(_flat_join, *map(as_tensor, nodes))
    return reshaped(whole, shape)


def _examples(trace: Trace, parts: Sequence[Any]) -> list[Any]:
    return [each.example if isinstance(each, Varying) else trace.constant(each) for each in parts]


def _node_of(part: Any, example: Any, result: Any) -> Node:
    node = part.node if isinstance(part, Varying) else repeated(example)
    return cast(node, dtype_of(example), dtype_of(result), not torch.is_tensor(result))


def joined(trace: Trace, join: Callable[[list[Any]], Any], parts: Sequence[Any]) -> Varying:
    """The result of a function such as `cat` or `stack`."""
    parts = [lifted_list(trace, np.array, p) if type(p) in (list, tuple) else p for p in parts]
    examples = _examples(trace, parts)
    result = join(examples)
    if not torch.is_tensor(result) and any(type(each) in (int, float) for each in examples):
        examples = list(map(np.asarray, examples))
        if join(examples).dtype != result.dtype:
            raise NotNative("it joins arrays with Python's numbers", "Make arrays of them first.")
    sizes = [math.prod(shape_of(each)) for each in examples]
    firsts = [0, *itertools.accumulate(sizes)]
    moved = np.asarray(join(list(map(_positions, examples, firsts))))
    nodes = [_node_of(*pair, result) for pair in zip(parts, examples, strict=True)]
    return derived(result, _moved(join_flat(nodes, (firsts[-1],)), np.arange(firsts[-1]), moved))


def _nested_example(trace: Trace, item: Any, leaves: list[Any]) -> Any:
    if type(item) in (list, tuple) and trace.is_own(item):
        return type(item)(_nested_example(trace, each, leaves) for each in item)
    leaves.append(item if isinstance(item, Varying) else trace.constant(item))
    return item.example if isinstance(item, Varying) else leaves[-1]


def lifted_list(
    trace: Trace, convert: Callable[[Any], Any], items: Any, has_dtype: bool = False
) -> Any:
    """`convert` makes an array or a tensor of nested lists, which may hold values of the row."""
    leaves: list[Any] = []
    result = convert(_nested_example(trace, items, leaves))
    if not any(isinstance(leaf, Varying) for leaf in leaves):
        return trace.fixed(result)
    dtype, is_numpys = dtype_of(result), not torch.is_tensor(result)
    nodes = []
    for leaf in leaves:
        if not isinstance(leaf, Varying):
            make: Any = np.array if is_numpys else torch.as_tensor
            nodes.append(repeated(make(leaf, dtype=result.dtype)))
        elif is_numpys and isinstance(leaf.example, (np.ndarray, np.generic)):
            nodes.append(cast_exactly(leaf.node, dtype_of(leaf.example), dtype, True))
        else:
            nodes.append(numbers_in(leaf if has_dtype else leaf.strict(), dtype, is_numpys))
    return derived(result, join_flat(nodes, shape_of(result)))


def _with_one_set(batch: torch.Tensor, places: Array, number: torch.Tensor) -> torch.Tensor:
    batch = batch.clone()
    batch[torch.arange(len(batch)), torch.from_numpy(places)] = number
    return batch


def assign(trace: Trace, target: Varying, key: Any, value: Any) -> None:
    """`target[key] = value`, for an array or a tensor that belongs to the row."""
    target.require_own()
    whole, example = target.example, _examples(trace, [value])[0]
    if isinstance(value, Varying):
        if not isinstance(example, ARRAYS) and dtype_of(example) != dtype_of(whole):
            raise NotNative("it assigns a number of another dtype", "Convert the number first.")
        node = cast_exactly(
            value.node, dtype_of(example), dtype_of(whole), not torch.is_tensor(whole)
        )
    else:  # the library converts a constant as it would for the row
        library: Any = torch if torch.is_tensor(whole) else np
        cell = library.empty(shape_of(example), dtype=whole.dtype)
        cell[...] = example
        node = repeated(cell)
    if isinstance(key, Varying) and is_integer(key.example) and not isinstance(value, Varying):
        whole[key.example] = example
        places = cast(key.node, dtype_of(key.example), torch.int64, True)
        places = as_numpy(in_range(places, 0, len(whole) - 1))
        target.overwrite(
            by_torch(_with_one_set, as_tensor(target.node), places, torch.as_tensor(cell))
        )
        return
    key, size = trace.constant(key), math.prod(whole.shape)
    moved, total = _positions(whole), size + math.prod(shape_of(example))
    added = np.arange(size, total).reshape(shape_of(example))
    whole[key], moved[key] = example, torch.from_numpy(added) if torch.is_tensor(whole) else added
    both = join_flat([target.node, node], (total,))
    target.overwrite(_moved(both, np.arange(total), np.asarray(moved)))


def one_hot(tensor: Varying, num_classes: int) -> Varying:
    example = torch.nn.functional.one_hot(tensor.example, num_classes)
    if num_classes < 1:
        raise NotNative("one_hot counts the classes in each row", "Pass num_classes.")
    return derived(
        example, checked(by_torch(torch.nn.functional.one_hot, as_tensor(tensor.node), num_classes))
    )
