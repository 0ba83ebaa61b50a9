"""Values in Python's lists, tuples, dicts and objects, which are read anew at each batch."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchshim._common.argument_checks import is_from
from torchshim._common.numpy_arrays import Array
from torchshim._native import _bridge
from torchshim.data.dataset_snapshot import DatasetSnapshot, NoSnapshot
from torchshim.data.program import Source
from torchshim.data.refusal import NotNative, name_of
from torchshim.data.translation.casts import cast
from torchshim.data.translation.indexing import Span, span_of_key
from torchshim.data.translation.nodes import (
    Node,
    as_numpy,
    by_numpy,
    by_torch,
    checked,
    regrouped,
    repeated,
)
from torchshim.data.translation.shapes import join_flat, rearranged
from torchshim.data.translation.trace import Trace, is_immutable, require_plain
from torchshim.data.translation.values import (
    ARRAYS,
    Memory,
    Varying,
    dtype_of,
    example_of,
    innermost,
    is_integer,
    numpy_dtype,
    shape_of,
)

MAX_UNROLLED = 64
Path = tuple[tuple[type, int, Any], ...]

_HOLDS_OBJECTS = "its rows lie in Python objects that may change"
_IMAGE_FACTS = operator.attrgetter("mode", "size")
_ARRAY_FACTS = operator.attrgetter("dtype", "shape", "strides")
_TENSOR_FACTS = operator.attrgetter("dtype", "shape", "requires_grad", "is_cpu", "layout")


def _read(root: Any, rows: Array, path: Path, form: Any) -> Any:
    found = _bridge.read_items(root, rows.tobytes(), path, form)
    if isinstance(form, type):
        return found
    return np.ndarray((len(rows), *form[0]), np.float64 if form[3] else np.int64, found)


def _read_all(objects: Any, path: Path, form: Any) -> Any:
    return _read(objects, np.arange(len(objects)), path, form)


def _taken(numbers: Array, rows: Array) -> Array:
    if rows.min() < 0:
        raise IndexError("a row is negative")
    taken: Array = numbers.take(rows, 0)
    return taken


class _ListSource(Source):
    def __init__(self, root: Any, path: Path, form: Any, is_only_checked: bool = False) -> None:
        self._root, self._path, self._form = root, path, form
        self._is_only_checked = is_only_checked

    def __call__(self, *arguments: Any) -> Any:
        return _read(self._root, arguments[0], self._path, self._form)

    def copied(self, snapshot: DatasetSnapshot) -> Callable[..., Any]:
        form, rows = self._form, len(self._root)
        if isinstance(form, type) and not (form in (str, bytes) or self._is_only_checked):
            raise NoSnapshot(_HOLDS_OBJECTS)
        if snapshot.is_measuring:
            snapshot.list_bytes += (
                8 * rows * (1 if isinstance(form, type) else int(np.prod(form[0])))
            )
            return self
        try:
            found = _read_all(self._root, self._path, form)
        except (ValueError, OverflowError):
            raise NoSnapshot("the rows of a list differ in their types or lengths") from None
        if isinstance(form, type):
            return _ListSource(found, (), form)
        return functools.partial(_taken, found)


class _DictSource(Source):
    def __init__(self, root: Any) -> None:
        self._root = root

    def __call__(self, *arguments: Any) -> Any:
        keys = arguments[0].tolist() if isinstance(arguments[0], np.ndarray) else arguments[0]
        return list(map(functools.partial(dict.get, self._root), keys))

    def copied(self, snapshot: DatasetSnapshot) -> _DictSource:
        if not all(map(is_immutable, self._root.values())):
            raise NoSnapshot(_HOLDS_OBJECTS)
        return self if snapshot.is_measuring else _DictSource(dict(self._root))


def _alike(objects: list[Any], facts: Callable[[Any], Any], expected: Any) -> list[Any]:
    if operator.countOf(map(facts, objects), expected) != len(objects):
        raise ValueError("the rows differ in their dtypes, shapes or keys")
    return objects


def _types_in(example: Any) -> set[type]:
    if type(example) not in (list, tuple):
        return {type(example)}
    return (
        set().union(*map(_types_in, example))
        if len(shape_of(example)) > 1
        else {*map(type, example)}
    )


class Item(Varying):
    """A Python object reached by a path of subscripts from each row of a list or of a batch.

    If its span is a window, it is the list of several such objects.
    """

    def __init__(
        self,
        trace: Trace,
        example: Any,
        root: Any,
        span: Span | None = None,
        path: Path = (),
        parent: Item | None = None,
    ) -> None:
        super().__init__(example, None)
        self._trace, self._root, self._span, self._path = trace, root, span, path
        self._parent, self._is_read = parent, False
        self._window = span.length if span else None
        self._one = example if self._window is None else example[0]
        self._checked: Node | None = None
        trace.before_compiling.append(self._check_if_unread)
        if isinstance(self._one, ARRAYS):
            require_plain(self._one)

    def _find(self, form: Any, is_only_checked: bool = False) -> Node:
        item: Item | None = self
        while item is not None:
            item._is_read, item = True, item._parent
        if self._span is None:
            node = by_numpy(_read_all, self._root, self._path, form)
        else:
            source = _ListSource(self._root, self._path, form, is_only_checked)
            node = by_numpy(source, self._span.places())
        return checked(node)

    def _check_if_unread(self) -> None:
        """Checks an unused item, since the user's code would raise if a row lacked it."""
        if not self._is_read:
            self._find(type(self._one), is_only_checked=True)

    def objects(self) -> Node:
        """A node for the list of this item's objects in a batch, all of the example's type."""
        if self._window is not None:
            raise NotNative("it returns a long list", "Make an array or a tensor of it.")
        return self._find(type(self._one))

    def _checked_objects(self, is_only_checked: bool) -> Node:
        one = self._one
        node = self._find(type(one), is_only_checked)
        tests: list[Any] = [len] * (type(one) in (list, tuple)) + [tuple] * (type(one) is dict)
        if isinstance(one, ARRAYS):
            tests = [_TENSOR_FACTS, torch.Tensor.stride] if torch.is_tensor(one) else [_ARRAY_FACTS]
        for facts in tests:
            node = by_numpy(_alike, node, facts, facts(one))
        return checked(node)

    def inspect(self) -> Any:
        self._checked = self._checked or self._checked_objects(is_only_checked=True)
        return self.example

    def _numbers(self, types: tuple[type, type], are_floats: bool) -> Node:
        return self._grouped(self._find((shape_of(self._one), *types, are_floats)))

    def _grouped(self, node: Node) -> Node:
        return node if self._window is None else regrouped(node, (self._window,))

    def as_floats(self) -> Node | None:
        is_plain = self._node is None and _types_in(self._one) <= {int, float}
        return self._numbers((int, float), True) if is_plain else None

    def as_index(self) -> Node | None:
        is_plain = self._node is None and type(self.example) in (int, np.int64)
        return self._numbers((int, np.int64), False) if is_plain else None

    def is_list_of_integers(self) -> bool:
        is_flat = type(self.example) is list and len(shape_of(self.example)) == 1
        return is_flat and self._window is None and _types_in(self.example) == {int}

    def lists(self) -> Node | None:
        return by_numpy(_each, _integers, self.objects()) if self.is_list_of_integers() else None

    def _pixels(self) -> Node:
        objects = by_numpy(_alike, self.objects(), _IMAGE_FACTS, _IMAGE_FACTS(self.example))
        if self.example.mode not in ("L", "RGB"):
            raise NotNative("it reads an image that is not grey or RGB", "Convert it once.")
        return by_numpy(_channels_first, by_numpy(_each, np.asarray, objects))

    def _read(self) -> Node:
        if is_from("PIL.Image", "Image", self._one):
            return self._pixels()
        one, dtype = self._one, dtype_of(self._one)
        if isinstance(one, ARRAYS):
            objects = self._checked_objects(is_only_checked=False)
            is_tensor = torch.is_tensor(one)
            stacked = by_torch(torch.stack, objects) if is_tensor else by_numpy(np.array, objects)
            return self._grouped(stacked)
        kind = type(innermost(one))
        if len(_types_in(one)) > 1 or issubclass(kind, (*ARRAYS, np.complexfloating)):
            raise NotNative(
                "it reads a list that mixes types, or holds arrays",
                "Give the conversion a dtype, or store one array for all rows.",
            )
        are_floats = dtype.is_floating_point or dtype == torch.bool
        stored = torch.float64 if are_floats else torch.int64
        return cast(self._numbers((kind, kind), are_floats), stored, dtype, True)

    def child(self, key: Any) -> Item:
        example, span = self.example, self._span
        if type(example) is not dict:
            key = range(len(example))[key]
        if span is not None and self._window is not None:
            return Item(self._trace, example[key], self._root, span.part(key), self._path, None)
        step = type(example), len(example), key
        return Item(self._trace, example[key], self._root, span, (*self._path, step), self)

    def part(self, key: slice) -> Any:
        places = range(len(self.example))[key]
        if self._span is not None and self._window is not None and places and places.step > 0:
            return Item(
                self._trace, self.example[key], self._root, self._span.part(key), self._path
            )
        if len(places) <= MAX_UNROLLED and (len(_types_in(self.example)) > 1 or not places):
            self.inspect()
            return self._trace.own(type(self.example)(map(self.child, places)))
        return part_of_numbers(self, key)

    def through(self, function: Callable[[Any], Any]) -> Item:
        """Applies a pure function to each row's object."""
        objects = checked(by_numpy(_each, function, self.objects()))
        return Item(self._trace, function(self.example), objects)


class TensorOfList(Varying):
    """`torch.tensor` of a list of integers. Unless a collator pads it, all have one length."""

    def __init__(self, trace: Trace, source: Item) -> None:
        super().__init__(torch.tensor(source.example), None, Memory(is_own=True))
        self._source, self._is_padded = source, False
        trace.before_compiling.append(lambda: None if self._is_padded else self._read())

    def _read(self) -> Node:
        return self._source.node

    def inspect(self) -> Any:
        self._source.inspect()
        return self.example

    def lists(self) -> Node | None:
        self._is_padded = not self.memory.writes
        return self._source.lists() if self._is_padded else None


def _integers(items: list[Any]) -> Array:
    numbers: Array = _read_all(items, (), ((), int, int, False))
    return numbers


def _channels_first(images: list[Array]) -> Array:
    batch = np.array(images)
    return batch[:, None] if batch.ndim == 3 else batch.transpose(0, 3, 1, 2)


def _each(function: Callable[[Any], Any], objects: list[Any]) -> list[Any]:
    return list(map(function, objects))


def part_of_numbers(value: Varying, key: Any) -> Varying:
    """A subscript of a list of numbers that the row has as one array."""
    zeros = np.zeros(shape_of(value.example), numpy_dtype(dtype_of(value.example)))
    array = Varying(zeros, value.node)
    return Varying(value.example[key], rearranged(operator.itemgetter(key), array).node)


def joined_lists(trace: Trace, parts: tuple[Any, Any]) -> Varying:
    """As in `[begin] + tokens`, where a list of the row has numbers of one type."""
    lists = [p if isinstance(p, Varying) else trace.constant(p) for p in parts]
    first, second = (example_of(p) for p in lists)
    if len(_types_in(example := first + second)) > 1 or len(shape_of(example)) > 1:
        raise NotNative("it joins lists of different types", "Use torch.cat or np.concatenate.")
    nodes = [p.node if isinstance(p, Varying) else repeated(p) for p in lists if p != []]
    return Varying(example, join_flat(nodes, (len(example),)))


def of_list(trace: Trace, root: Any, key: Any) -> Item:
    """A row or a window of a list or tuple."""
    span = span_of_key(trace, key).counted_from_the_start(
        trace, lambda: trace.guards.equal(len, root)
    )
    span.require_within(trace, len(root))
    example = root[span.first if span.length is None else span.as_slice()]
    return Item(trace, example, root, span)


def of_dict(trace: Trace, root: Any, key: Varying) -> Item:
    if type(root) is collections.defaultdict:
        raise NotNative("a defaultdict adds each key that it lacks", "Make it a plain dict.")
    if isinstance(key, Item) and isinstance(key.example, str):
        keys = key.objects()
    elif is_integer(key.example) and not torch.is_tensor(key.example):
        keys = as_numpy(key.node)
    else:
        raise NotNative(f"it looks a {name_of(key.example)} up in a dict")
    if (example := dict.get(root, key.example)) is None:  # which stands for a missing key
        raise NotNative("it looks up a key that the dict lacks")
    return Item(trace, example, by_numpy(_DictSource(root), keys))
