"""Subscripts of arrays and tensors. The dataset's rows and windows become views to gather."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from torchshim._common.numpy_arrays import Array
from torchshim.data.refusal import NotNative
from torchshim.data.translation.casts import cast, is_whole
from torchshim.data.translation.nodes import (
    ROWS,
    Node,
    Take,
    as_numpy,
    by_numpy,
    checked,
    in_range,
    regrouped,
    reshaped,
)
from torchshim.data.translation.shapes import rearranged
from torchshim.data.translation.trace import Trace
from torchshim.data.translation.values import (
    ARRAYS,
    Affine,
    Varying,
    derived,
    dtype_of,
    is_integer,
    shape_of,
    varies,
)
from torchshim.data.views import strides_of, view_of

_PAST_THE_END = "Make __len__ count only the rows whose data are complete."


class Span(NamedTuple):
    """The indices that a row reads along one axis: `length` from `start`, or one if None."""

    start: Node  # int64, in NumPy
    first: int  # in the example
    affine: Affine | None
    length: int | None = None
    step: int = 1

    @property
    def reach(self) -> int:
        return 0 if self.length is None else (self.length - 1) * self.step

    def as_slice(self) -> slice:
        return slice(self.first, self.first + self.reach + 1, self.step)

    def part(self, key: Any) -> Span:
        """One place of a window, or a shorter window."""
        places = range(self.length or 0)[key]
        first = places.start if isinstance(places, range) else places
        offset, affine = first * self.step, self.affine
        start = by_numpy(operator.add, self.start, offset)
        moved = Span(
            start, self.first + offset, affine and affine._replace(offset=affine.offset + offset)
        )
        if not isinstance(places, range):
            return moved
        if not places or places.step < 0:
            raise NotNative("it takes an empty or reversed part of a window")
        return moved._replace(length=len(places), step=self.step * places.step)

    def counted_from_the_start(self, trace: Trace, size: Callable[[], int]) -> Span:
        """Wraps an index that is known to go negative. Any other negative one is read in Python."""
        low, high = self.affine.bounds(trace.rows) if self.affine else (self.first, 0)
        if low >= 0 or self.length is not None or low < -size():
            return self
        start = by_numpy(_wrapped, self.start, size())
        affine = (
            self.affine._replace(offset=self.affine.offset + size())
            if self.affine and high < 0
            else None
        )
        return Span(start, self.first % size(), affine)

    def require_within(self, trace: Trace, size: int) -> None:
        low, high = self.affine.bounds(trace.rows) if self.affine else (self.first, self.first)
        if low < 0 or high + self.reach >= size:
            what = "an index" if self.length is None else "a window"
            side = "before the start" if low < 0 else "past the end"
            raise NotNative(f"{what} reaches {side} of the data for some rows", _PAST_THE_END)

    def places(self) -> Node:
        """All indices of the span, for each row in turn."""
        if self.length is None:
            return self.start
        return by_numpy(spelled_out, self.start, np.arange(self.length) * self.step)


def _wrapped(places: Array, size: int) -> Array:
    return np.where(places < 0, places + size, places)


def spelled_out(starts: Array, offsets: Array) -> Array:
    return np.ravel(starts[:, None] + offsets)


def _as_index(value: Varying) -> Node:
    if not is_whole(dtype := dtype_of(value.example)) or dtype == torch.uint64:
        raise NotNative("it indexes with values of the row that are not whole numbers")
    return value.as_index() or as_numpy(cast(value.node, dtype, torch.int64, True))


def _of_length(starts: Array, stops: Array, length: int) -> Array:
    if (stops - starts != length).any() or starts.min() < 0:
        raise ValueError("the windows differ in length")
    return starts


def span_of_key(trace: Trace, key: Any) -> Span:
    """The span of an integer index, or of a slice whose two ends depend on the row."""
    if isinstance(key, Varying) and is_integer(key.example):
        return Span(_as_index(key), int(key.example), key.affine)
    ends = (key.start, key.stop) if isinstance(key, slice) else (None,)
    if not all(isinstance(end, Varying) and is_integer(end.example) for end in ends):
        raise NotNative("it picks a number of items that depends on the row", "Use one length.")
    start, stop = key.start, key.stop
    step = 1 if key.step is None else operator.index(trace.constant(key.step))
    length, node = int(stop.example) - int(start.example), _as_index(start)
    affine = start.affine if start.affine and stop.affine else None
    if length < 1 or step < 1 or (affine and affine.scale != stop.affine.scale):
        raise NotNative("its windows are empty or differ in length", "Use one length.")
    if affine is None:
        node = checked(by_numpy(_of_length, node, _as_index(stop), length, is_view=True))
    return Span(node, int(start.example), affine, len(range(0, length, step)), step)


def rows_of(trace: Trace, column: Any, span: Span) -> Take:
    """Takes from `column` the row at each start of the span. `column` holds only valid starts."""
    if span.affine is None or (span.affine.scale < 0 and torch.is_tensor(column)):
        return Take(column, span.start)
    (stride, *strides), (scale, offset) = strides_of(column), span.affine
    shape = trace.rows, *column.shape[1:]
    return Take(view_of(column, shape, (stride * scale, *strides), stride * offset), ROWS)


def _axes_taken(part: Any) -> int:
    if part is None or part is ...:
        return 0
    if isinstance(part, bool):
        raise NotNative("it indexes with a bool")
    is_mask = isinstance(part, (*ARRAYS, list)) and np.asarray(part).dtype == bool
    return np.ndim(part) if is_mask else 1


def _combined(steps: tuple[int, ...], *indices: Array) -> Array:
    total: Array = sum(map(operator.mul, indices, steps))
    return total


def _take(trace: Trace, source: Any, cuts: list[Any]) -> Take:
    """`cuts` has a `Span` or a slice for each axis, and the result keeps all axes."""
    spans = {axis: cut for axis, cut in enumerate(cuts) if isinstance(cut, Span)}
    source = source[tuple(slice(None) if isinstance(cut, Span) else cut for cut in cuts)]
    shape, strides = list(source.shape), list(strides_of(source))
    counts, steps = [], [strides[axis] for axis in spans]
    for axis, span in spans.items():
        span.require_within(trace, shape[axis])
        counts.append(shape[axis] - span.reach)
        shape[axis], strides[axis] = span.length or 1, strides[axis] * span.step
    if len(spans) == 1:
        column = view_of(source, (counts[0], *shape), (steps[0], *strides))
        return rows_of(trace, column, *spans.values())
    if min(steps) < 1:
        raise NotNative("it indexes a reversed or expanded array twice", "Store a copy of it.")
    unit = math.gcd(*steps)
    units = tuple(step // unit for step in steps)
    starts = (in_range(s.start, 0, n - 1) for s, n in zip(spans.values(), counts, strict=True))
    rows = 1 + sum((count - 1) * each for count, each in zip(counts, units, strict=True))
    column = view_of(source, (rows, *shape), (unit, *strides))
    return Take(column, by_numpy(_combined, units, *starts))


def _of_dataset(trace: Trace, source: Any, key: tuple[Any, ...]) -> Varying:
    """Indexes a dataset's array: C++ gathers what it can, and the rest of the key follows."""
    key = tuple(part if varies(part) else trace.constant(part) for part in key)
    free = source.ndim - sum(map(_axes_taken, key))
    cuts, rest = list[Any](), list[Any]()
    for part in key:
        if varies(part):
            size = functools.partial(int, source.shape[len(cuts)])
            cuts.append(span := span_of_key(trace, part).counted_from_the_start(trace, size))
            rest.append(0 if span.length is None else slice(None))
        elif is_integer(part):
            place = range(source.shape[len(cuts)])[int(part)]
            cuts, rest = [*cuts, slice(place, place + 1)], [*rest, 0]
        elif isinstance(part, slice):
            cuts, rest = [*cuts, part], [*rest, slice(None)]
        else:
            cuts += [slice(None)] * (free if part is ... else _axes_taken(part))
            rest.append(part)
    node = _take(trace, source, cuts)
    example = source[tuple(cut.as_slice() if isinstance(cut, Span) else cut for cut in cuts)]
    result: Varying = rearranged(operator.itemgetter(tuple(rest)), Varying(example, node))
    return result


def counting(trace: Trace, make: Callable[..., Any], start: Any, stop: Any) -> Varying:
    """As `np.arange(i, i + n)`."""
    span = span_of_key(trace, slice(start, stop))
    example = make(span.first, span.first + span.reach + 1)
    if not type(start.example) is type(stop.example) is int:
        raise NotNative("it counts between numbers that are not ints")
    return derived(example, regrouped(span.places(), (len(example),)))


def _looked_up(source: Any, index: Varying) -> Varying:
    """`source[index]`, where a row has a whole array of indices."""
    is_mask = torch.is_tensor(index.example) and index.example.dtype == torch.uint8
    shape = shape_of(index.example)
    # Torch and NumPy read some lists, and some of each other's arrays, as a tuple or a scalar.
    is_ambiguous = type(index.example) is tuple or (type(index.example) is list and len(shape) > 1)
    if is_mask or is_ambiguous or not math.prod(shape):
        raise NotNative("it indexes with a mask or a tuple of the row")
    example = source[index.example]
    if shape_of(example) != (*shape, *source.shape[1:]):
        raise NotNative("it indexes an array with a tensor", "Use one library for both.")
    return Varying(example, regrouped(Take(source, by_numpy(np.ravel, _as_index(index))), shape))


def _constant_part(trace: Trace, source: Any, key: tuple[Any, ...]) -> Any:
    key = trace.constant(trace.own(key))
    if not all(part is None or part is ... or type(part) in (int, slice) for part in key):
        return trace.fixed(trace.constant(source)[key])
    view = trace.own(source[key if ... in key else (*key, ...)])
    is_number = isinstance(source[key], np.generic)
    return trace.constant(view)[()] if is_number else view


def of_array(trace: Trace, source: Any, key: Any) -> Any:
    """A subscript of an array or tensor that is the same for all rows."""
    trace.watch(source)
    if isinstance(key, str):
        return trace.own(source[key])  # a field of a structured array
    if type(key) is list and len(key) == 1 and varies(key[0]) and type(key[0].example) is int:
        picked = of_array(trace, source, key[0])  # as `source[[i]]`, which copies the row
        return derived(source[[key[0].example]], reshaped(picked.node, (1, *source.shape[1:])))
    parts = key if type(key) is tuple else (key,)
    if not varies(parts):
        return _constant_part(trace, source, parts)
    dtype_of(source)
    if isinstance(key, Varying) and shape_of(key.example):
        return _looked_up(source, key)
    return _of_dataset(trace, source, parts)


def of_row(trace: Trace, value: Varying, key: Any) -> Any:
    """A subscript of an array or tensor that depends on the row."""
    if not varies(key):
        return rearranged(operator.itemgetter(trace.constant(key)), value)
    node = value.node
    if not isinstance(node, Take) or value.memory.is_own or node.dtype is not None:
        raise NotNative("it indexes one value of the row with another", "Index the array once.")
    first = Varying(0, node.index)
    first.affine = Affine(1, 0) if node.index is ROWS else None
    result = _of_dataset(trace, node.column, (first, *(key if type(key) is tuple else (key,))))
    if torch.is_tensor(result.example) != torch.is_tensor(value.example):
        raise NotNative("it indexes one value of the row with another", "Index the array once.")
    return result
