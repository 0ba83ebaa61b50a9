"""Subscripts, lengths and iteration, for each kind of value."""

from __future__ import annotations

import collections
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchshim._common.argument_checks import is_from
from torchshim.data.guards import MISSING
from torchshim.data.refusal import NotNative, name_of
from torchshim.data.torch_internals import submodules_of
from torchshim.data.translation import (
    arithmetic,
    arrow,
    dataframes,
    indexing,
    items,
    objects,
    series,
)
from torchshim.data.translation.items import MAX_UNROLLED, Item
from torchshim.data.translation.nodes import by_numpy, in_range
from torchshim.data.translation.text_window import TextWindow
from torchshim.data.translation.trace import DICTS, Trace, is_immutable
from torchshim.data.translation.values import ARRAYS, Varying, is_integer, varies

Call = Callable[..., Any]

_MAX_STEPS = 256  # of one loop
_BRANCH = (
    "Compute the result, as in `int(y > 0)`, look it up in a dict, or work it out for all rows in "
    "__init__."
)


def unwrapped(trace: Trace, value: Any) -> Any:
    """The dict inside a tokenizer's result, or a selection of a whole frame."""
    tokenizers = sys.modules.get("transformers.tokenization_utils_base")
    wrappers = collections.UserDict, getattr(tokenizers, "BatchEncoding", None)
    if isinstance(value, Item) and type(value.example) in wrappers:
        return value.through(operator.attrgetter("data"))
    if type(value) in wrappers:
        return trace.guards.attribute(value, "data")
    return dataframes.selection_of(trace, value) if dataframes.is_pandas(value) else value


def is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple) or objects.is_named_tuple(type(value))


def _of_row(trace: Trace, owner: Varying, key: Any) -> Any:
    example = owner.example
    if isinstance(example, (*ARRAYS, np.number, np.bool_)):
        return indexing.of_row(trace, owner, key)
    if varies(key) or not (is_sequence(example) or type(example) is dict):
        raise NotNative(f"it indexes a {name_of(example)} of the row")
    key = trace.constant(key)
    if not isinstance(owner, Item):
        return items.part_of_numbers(owner, key)
    return owner.part(key) if isinstance(key, slice) else owner.child(key)


def _of_range(trace: Trace, owner: range, key: Varying) -> Any:
    if not (
        type(key.example) is int and key.bounds and 0 <= key.bounds[0] <= key.bounds[1] < len(owner)
    ):
        raise NotNative("it may index a range past its end")
    scaled = arithmetic.binary(trace, operator.mul, key, owner.step)
    return arithmetic.binary(trace, operator.add, scaled, owner.start)


def _of_objects(trace: Trace, array: Any, key: Any) -> Item:
    if (span := indexing.span_of_key(trace, key)).length is not None:
        raise NotNative("it takes a window of an array of objects", "Store numbers in it.")
    rows = in_range(span.start, 0, len(array) - 1)
    return Item(trace, array[span.first], by_numpy(dataframes.ObjectColumn(array), rows))


def _of_container(trace: Trace, owner: Any, key: Any) -> Any:
    if varies(key):
        if trace.is_own(owner):
            owner = trace.constant(owner)
        if type(owner) in DICTS and isinstance(key, Varying):
            return items.of_dict(trace, owner, key)
        return items.of_list(trace, owner, key)
    key = trace.constant(key)
    if isinstance(key, slice):
        return trace.own(trace.members(owner)[key])
    if trace.is_own(owner):
        return owner[key]
    if type(owner) not in DICTS:
        return trace.guards.same(operator.getitem, owner, key)
    if (found := trace.guards.same(dict.get, owner, key, MISSING)) is MISSING:
        raise KeyError(key)
    return found


def subscript(trace: Trace, owner: Any, key: Any, call: Call) -> Any:
    """`call(function, *arguments)` translates the `__getitem__` of any other object."""
    inner = unwrapped(trace, owner)
    if isinstance(inner, (dataframes.Selection, dataframes.Indexer)):
        return dataframes.subscript(inner, key)
    if inner is not owner and not isinstance(key, str):
        raise NotNative(f"it indexes a {name_of(owner)} with a number", "Index each of its lists.")
    if isinstance(inner, Varying):
        return _of_row(trace, inner, key)
    if type(inner) is np.ndarray and inner.dtype.kind in "OU" and inner.ndim == 1 and varies(key):
        return _of_objects(trace, trace.watch(inner), key)
    if is_from("pandas", "RangeIndex", inner) and isinstance(key, Varying):
        return _of_range(trace, range(inner.start, inner.stop, inner.step), key)
    if isinstance(inner, ARRAYS):
        return indexing.of_array(trace, inner, key)
    if is_sequence(inner) or type(inner) in DICTS:
        return _of_container(trace, inner, key)
    if type(inner) is range and isinstance(key, Varying):
        return _of_range(trace, inner, key)
    if type(inner) is str and varies(key):
        return TextWindow(trace, inner, key)
    if is_immutable(inner):
        return inner[trace.constant(key)]
    if type(inner) is getattr(sys.modules.get("datasets"), "Dataset", None):
        return arrow.row_of(trace, inner, key)
    if (method := objects.special_method(trace, inner, "__getitem__")) is None:
        raise NotNative(f"it indexes a {name_of(inner)}")
    return call(method, key)


def length(trace: Trace, value: Any, call: Call) -> int:
    if dataframes.is_pandas(value):
        return len(trace.guards.attribute(value, "index"))
    value = unwrapped(trace, value)
    if isinstance(value, dataframes.Selection):
        return int(dataframes.attribute(value, "shape")[0])
    if isinstance(value, Varying):
        if isinstance(value.example, (str, bytes)):
            raise NotNative("it uses the length of a text of the row")
        return len(value.inspect())
    if isinstance(value, ARRAYS):
        return len(trace.watch(value))
    if is_immutable(value) or trace.is_own(value):
        return len(value)
    if is_sequence(value) or type(value) in (*DICTS, set, frozenset):
        return int(trace.guards.equal(len, value))
    if is_from("datasets", "Dataset", value):
        return arrow.length_of(trace, value)
    if (method := objects.special_method(trace, value, "__len__")) is None:
        raise NotNative(f"it asks for the length of a {name_of(value)}")
    return operator.index(trace.constant(call(method)))


def elements(trace: Trace, value: Any, call: Call) -> list[Any]:
    """The items that a loop over the value gives."""
    value = unwrapped(trace, value)
    if is_sequence(value) or type(value) in DICTS:
        found = trace.members(value)
    elif type(value) is torch.nn.Sequential:
        found = trace.members(submodules_of(value)).values()
    elif isinstance(value, Item) and type(value.example) is dict:
        found = value.inspect()
    elif isinstance(value, dataframes.Selection):
        found = series.cells_of(value)
    elif isinstance(value, (Varying, *ARRAYS)):
        is_sized = isinstance(value, Item) and is_sequence(value.example) and value.example
        count = len(value.example) if is_sized else length(trace, value, call)  # type: ignore[union-attr]
        if count > MAX_UNROLLED:
            raise NotNative("it loops over the many numbers of a row", "Use one array operation.")
        found = [subscript(trace, value, place, call) for place in range(count)]
    elif is_immutable(value):
        found = value
    else:
        raise NotNative(f"it loops over a {name_of(value)}", "Loop over a list.")
    if len(found) > _MAX_STEPS:
        raise NotNative("it runs a long loop for each row", "Use one array operation.")
    return list(found)


def contains(trace: Trace, container: Any, value: Any) -> bool:
    container = unwrapped(trace, container)
    if isinstance(container, Item) and type(container.example) is dict:
        return trace.constant(value) in container.inspect()
    if isinstance(value, Varying):
        raise NotNative("it branches on the row", _BRANCH)
    if type(container) in DICTS:
        return bool(trace.guards.same(dict.__contains__, container, trace.constant(value)))
    return trace.constant(value) in trace.constant(container)


def truth(trace: Trace, value: Any, call: Call) -> bool:
    if isinstance(value, Varying):
        is_bool = type(value.example) in (bool, np.bool_) or is_integer(value.example)
        low, high = value.bounds or (-1, 1)
        if not (is_bool or torch.is_tensor(value.example)) or (low <= 0 <= high and low != high):
            raise NotNative("it branches on the row", _BRANCH)
        return bool(low)
    if is_immutable(value) or isinstance(value, ARRAYS):
        return bool(trace.constant(value))
    if dataframes.is_pandas(value) or isinstance(value, dataframes.Selection):
        raise NotNative("it branches on the row", _BRANCH)
    if type(value) is torch.nn.Sequential:
        return bool(elements(trace, value, call))
    if hasattr(type(value), "__bool__"):
        return truth(trace, call(objects.special_method(trace, value, "__bool__")), call)
    return not hasattr(type(value), "__len__") or length(trace, value, call) > 0
