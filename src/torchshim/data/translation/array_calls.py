"""The functions and methods of torch, NumPy and PIL that are known to be pure."""

from __future__ import annotations

import copy
import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchshim.data.refusal import NotNative, name_of
from torchshim.data.translation import (
    arithmetic,
    casts,
    dataframes,
    indexing,
    reductions,
    series,
    shapes,
    vision,
)
from torchshim.data.translation.items import Item, TensorOfList
from torchshim.data.translation.library_code import belongs_to, require_own
from torchshim.data.translation.nodes import repeated
from torchshim.data.translation.trace import Trace
from torchshim.data.translation.values import ARRAYS, Varying, derived, example_of, shape_of

Handler = Callable[[Trace, Any, list[Any], dict[str, Any]], Any]

_ALWAYS_VIEWS = "view squeeze unsqueeze expand_dims transpose permute t swapaxes moveaxis movedim"
_ALWAYS_VIEWS += " expand narrow select unfold numpy from_numpy detach"
_MOVES = "reshape flatten ravel unflatten flip fliplr flipud repeat repeat_interleave tile roll"
_MOVES += " rot90 atleast_1d atleast_2d atleast_3d broadcast_to split chunk unbind view squeeze"
_MOVES += " unsqueeze expand_dims transpose permute t swapaxes moveaxis movedim expand narrow"
_MOVES += " select unfold rollaxis"
_CONVERSIONS = "tensor as_tensor from_numpy array asarray asanyarray ascontiguousarray copy clone"
_CONVERSIONS += " detach contiguous numpy cpu to type astype item tolist float double half bfloat16"
_CONVERSIONS += " long int short char byte bool float16 float32 float64 int8 int16 int32 int64"
_CONVERSIONS += " uint8 uint16 uint32 bool_"
_LEGACY_TYPES = "Tensor FloatTensor DoubleTensor LongTensor IntTensor ShortTensor ByteTensor"
_LEGACY_TYPES += " CharTensor BoolTensor"
_OPERATORS = {
    "add": operator.add,
    **dict.fromkeys(["sub", "subtract"], operator.sub),
    **dict.fromkeys(["mul", "multiply"], operator.mul),
    **dict.fromkeys(["div", "divide", "true_divide"], operator.truediv),
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}
_OF_CONSTANTS = "eye tril triu linspace sqrt ceil floor prod sum mean std log exp size numel"
_OF_CONSTANTS += " nelement dim dtype device"
_SIZES = "size", "dim", "numel", "nelement", "ndimension"


def _with_constants(trace: Trace, function: Any, given: list[Any], named: dict[str, Any]) -> Any:
    """Binds all arguments but the first as constants, and returns a function of the first."""
    if named.keys() & {"out", "pin_memory", "casting"} or named.get("order", "C") != "C":
        raise NotNative(f"it gives {name_of(function)} an option that has no translation")
    given, named = trace.constant(trace.own(given[1:])), trace.constant(trace.own(named))
    words = [
        str(each) for each in (named.get("device"), *given) if type(each) in (str, torch.device)
    ]
    if {"A", "K", "F"}.intersection(
        words
    ):  # an order that may depend on how the row lies in memory
        raise NotNative(f"it gives {name_of(function)} an order of axes")
    if any(word.startswith(("cuda", "mps", "xpu", "meta")) for word in words):
        raise NotNative("it moves each row to a device", "Move each batch there instead.")
    return lambda first: function(first, *given, **named)


def of_constants(trace: Trace, function: Any, given: list[Any], named: dict[str, Any]) -> Any:
    if any(isinstance(each, Varying) for each in given):
        raise NotNative(f"it calls {name_of(function)} on a value of the row")
    return trace.fixed(_with_constants(trace, function, given, named)(trace.constant(given[0])))


def _of_constant_array(trace: Trace, function: Any, given: list[Any], named: dict[str, Any]) -> Any:
    """Applies a function to a constant array. A view stays a view, so a large one is not copied."""
    name, array = name_of(function), given[0]
    if isinstance(array, ARRAYS):
        is_in_order = array.is_contiguous() if torch.is_tensor(array) else array.flags.c_contiguous
        if name in _ALWAYS_VIEWS.split() or (name == "reshape" and is_in_order):
            return trace.own(_with_constants(trace, function, given, named)(trace.watch(array)))
    return of_constants(trace, function, given, named)


def _move(trace: Trace, function: Any, given: list[Any], named: dict[str, Any]) -> Any:
    if not isinstance(given[0], Varying):
        return _of_constant_array(trace, function, given, named)
    if not isinstance(given[0].example, (*ARRAYS, np.generic)):
        given = [casts.converted(np.array, given[0]), *given[1:]]
    return shapes.rearranged(_with_constants(trace, function, given, named), given[0])


def _convert(trace: Trace, function: Any, given: list[Any], named: dict[str, Any]) -> Any:
    value, convert = given[0], _with_constants(trace, function, given, named)
    dtypes = *given[1:], named.get("dtype")
    has_dtype = isinstance(function, type) or any(each is not None for each in dtypes)
    if isinstance(value, dataframes.Selection):
        return dataframes.converted(convert, value)
    if isinstance(value, series.ComputedRow) and function in (np.array, np.asarray):
        value = value.values
    if type(value) in (list, tuple):
        if function is np.array and any(isinstance(each, dataframes.Selection) for each in value):
            as_array = functools.partial(dataframes.converted, lambda row: convert([row])[0])
            value = trace.own(
                [as_array(x) if isinstance(x, dataframes.Selection) else x for x in value]
            )
        return shapes.lifted_list(trace, convert, value, has_dtype)
    if not isinstance(value, Varying):
        return _of_constant_array(trace, function, given, named)
    if isinstance(value, Item) and type(value.example) is str and function in (int, float):
        return value.through(convert)
    if isinstance(value, Item) and value.is_list_of_integers():
        example = convert(value.example)
        if torch.is_tensor(example) and example.dtype == torch.int64 and example.ndim == 1:
            return TensorOfList(trace, value)
    if vision.is_pil(value):
        value = vision.to_array(value)
    if function is torch.tensor and torch.is_tensor(value.example):
        # `torch.tensor(tensor)` would warn from this line. The trial runs the real call, which
        # warns from the user's line.
        as_tensor = _with_constants(trace, torch.as_tensor, given, named)
        return casts.converted(lambda tensor: as_tensor(tensor.clone()), value)
    return casts.converted(convert, value if has_dtype else value.strict())


def _legacy(trace: Trace, function: Any, given: list[Any], named: dict[str, Any]) -> Any:
    example = example_of(given[0])
    if (
        len(given) != 1
        or type(example) is torch.Size
        or not (type(example) is list or shape_of(example))
    ):
        cause = f"{name_of(function)} takes a number for a size, and gives arbitrary values"
        raise NotNative(cause, "Write torch.tensor(number).")
    return _convert(trace, function, given, named)


def _compute(name: str) -> Handler:
    def handler(trace: Trace, function: Any, given: list[Any], named: dict[str, Any]) -> Any:
        first = example_of(given[0])
        kind = np.ndarray if isinstance(function, np.ufunc) else torch.Tensor
        if named or len(given) != 2 or not isinstance(first, kind):
            raise NotNative(f"it calls {name} with options", "Write it with an operator.")
        if not name.endswith("_"):
            return arithmetic.binary(trace, _OPERATORS[name], *given)
        if not isinstance(given[0], Varying):
            raise NotNative("it writes to a tensor that all rows share", "Write `x = x + y`.")
        return arithmetic.in_place(trace, _OPERATORS[name[:-1]], *given)

    return handler


def _absolute(trace: Trace, function: Any, given: list[Any], named: dict[str, Any]) -> Any:
    return arithmetic.unary(trace, function, *given, **named)


def _reduce(trace: Trace, function: Any, given: list[Any], named: dict[str, Any]) -> Any:
    if not isinstance(given[0], Varying):
        return of_constants(trace, function, given, named)
    if named.keys() - {"axis", "dim"} or any(type(each) is not int for each in given[1:]):
        raise NotNative(f"it calls {name_of(function)} with options")
    reduce = _with_constants(trace, function, given, named)
    return reductions.reduced(name_of(function), reduce, given[0])


def _join(trace: Trace, function: Any, given: list[Any], named: dict[str, Any]) -> Any:
    if function is np.append:
        append = _with_constants(
            trace, lambda pair, *a, **k: np.append(*pair, *a, **k), given[1:], named
        )
        return shapes.joined(trace, append, given[:2])
    if type(given[0]) not in (list, tuple) or "dtype" in named:
        raise NotNative("it joins a list of the row", "Store one array for all rows.")
    return shapes.joined(
        trace, _with_constants(trace, function, given, named), trace.members(given[0])
    )


def _filled(trace: Trace, function: Any, given: list[Any], named: dict[str, Any]) -> Any:
    """Translates `zeros` and the like. Each row gets its own array, which it may write to."""
    if name_of(function).endswith("_like") and isinstance(given[0], Varying):
        example = _with_constants(trace, function, given, named)(given[0].strict().example)
    else:
        example = of_constants(trace, function, given, named)
    if name_of(function) == "empty":
        example[...] = 0
    return derived(example, repeated(example))


def _arange(trace: Trace, function: Any, given: list[Any], named: dict[str, Any]) -> Any:
    if len(given) == 2 and not named and isinstance(given[0], Varying):
        return indexing.counting(trace, function, *given)
    return of_constants(trace, function, given, named)


def _text(trace: Trace, function: Any, given: list[Any], named: dict[str, Any]) -> Any:
    if isinstance(given[0], Item) and isinstance(given[0].example, str) and len(given) == 1:
        return given[0].through(str)
    return of_constants(trace, function, given, named)


def _scatter(trace: Trace, function: Any, given: list[Any], named: dict[str, Any]) -> Any:
    """Translates `scatter_` on a one-dimensional tensor, as used to make a one-hot label."""
    target, axis, place, number = (
        *given,
        *(named[k] for k in ("dim", "index", "value") if k in named),
    )
    if not isinstance(target, Varying) or (target.example.ndim, axis) != (1, 0):
        raise NotNative("it scatters into more than one axis", "Use one_hot.")
    shapes.assign(trace, target, place, trace.constant(number))
    return target


def _one_hot(trace: Trace, function: Any, given: list[Any], named: dict[str, Any]) -> Any:
    return shapes.one_hot(given[0], *map(trace.constant, (*given[1:], *named.values())))


def _from_array(trace: Trace, function: Any, given: list[Any], named: dict[str, Any]) -> Any:
    return vision.from_array(_with_constants(trace, function, given, named), given[0])


def _by_name() -> dict[str, Handler]:
    groups: list[tuple[str, Handler]] = [
        (_OF_CONSTANTS, of_constants),
        (_MOVES, _move),
        (_CONVERSIONS, _convert),
        (_LEGACY_TYPES, _legacy),
        ("cat concat concatenate stack hstack vstack dstack column_stack append", _join),
        ("empty zeros ones full zeros_like ones_like full_like", _filled),
        (" ".join(reductions.REDUCTIONS), _reduce),
        ("arange", _arange),
        ("scatter_", _scatter),
        ("abs absolute neg negative", _absolute),
    ]
    handlers = {name: handler for names, handler in groups for name in names.split()}
    return handlers | {each: _compute(each) for name in _OPERATORS for each in (name, f"{name}_")}


_METHODS = _by_name()


def _of_library(library: Any) -> list[tuple[Any, Handler]]:
    found = ((vars(library).get(name), handler) for name, handler in _METHODS.items())
    return [(each, handler) for each, handler in found if belongs_to(each, library.__name__)]


_FUNCTIONS: dict[int, tuple[Any, Handler]] = {
    id(function): (function, handler)
    for function, handler in (
        *_of_library(torch),
        *_of_library(np),
        *((function, _convert) for function in (int, float, bool, copy.copy, copy.deepcopy)),
        *((vars(math)[name], of_constants) for name in ("ceil", "floor", "sqrt", "prod", "log")),
        *((function, of_constants) for function in (round, sum, sorted, range)),
        (abs, _absolute),
        (str, _text),
        (torch.nn.functional.one_hot, _one_hot),
    )
    if callable(function) and function is not np.select
}


def handler_of(function: Any) -> Handler | None:
    image, vision_utils = sys.modules.get("PIL.Image"), sys.modules.get("torchvision.utils")
    makers = getattr(image, "fromarray", None), getattr(vision_utils, "_Image_fromarray", None)
    if any(function is each for each in makers) and belongs_to(function, "PIL", "torchvision"):
        return _from_array
    return _FUNCTIONS.get(id(function), (None, None))[1]


def _method_caller(name: str) -> Any:
    def call(owner: Any, *given: Any, **named: Any) -> Any:
        return getattr(owner, name)(*given, **named)

    call.__name__ = name
    return call


def call_method(
    trace: Trace, owner: Any, name: str, given: list[Any], named: dict[str, Any]
) -> Any:
    """Translates a method call on a number, an array, a tensor or an image."""
    example = example_of(owner)
    if vision.is_pil(owner) and name in ("convert", "copy"):
        return vision.in_mode(owner, *map(trace.constant, given or [example.mode]), **named)
    if torch.is_tensor(example) and name in _SIZES:
        known = owner.inspect() if isinstance(owner, Varying) else trace.watch(owner)
        return _with_constants(trace, _method_caller(name), [owner, *given], named)(known)
    if torch.is_tensor(example) and name in ("type_as", "view_as", "reshape_as"):
        other = given[0].inspect() if isinstance(given[0], Varying) else trace.watch(given[0])
        name, given = ("to", [other.dtype]) if name == "type_as" else (name[:-3], [other.shape])
    is_known = isinstance(example, (*ARRAYS, np.generic)) or (type(example), name) == (list, "copy")
    if not is_known or name not in _METHODS or not hasattr(example, name):
        raise NotNative(f"it calls `{name}` of a {name_of(example)}, which has no translation")
    require_own(trace.guards.attribute(type(example), name), name, "torch", "numpy")
    return _METHODS[name](trace, _method_caller(name), [owner, *given], named)


def attribute(trace: Trace, owner: Any, name: str) -> Any:
    """Translates an attribute of an array or tensor. Returns None for a method or unknown one."""
    if name in ("shape", "size", "ndim", "dtype", "device"):
        known = owner.inspect() if isinstance(owner, Varying) else trace.watch(owner)
        return None if callable(found := getattr(known, name)) else found
    if name in ("T", "mT"):
        if isinstance(owner, Varying):
            return shapes.rearranged(operator.attrgetter(name), owner)
        return trace.own(getattr(trace.watch(owner), name))
    example = example_of(owner)
    return owner if name == "data" and torch.is_tensor(example) else None
