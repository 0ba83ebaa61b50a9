"""Translates operators whose result for an element does not depend on its place in the batch.

That rules out powers, logarithms and sums, which libraries round differently in vector code.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchshim.data.refusal import NotNative
from torchshim.data.translation import pictures
from torchshim.data.translation.casts import (
    cast,
    cast_numbers,
    is_short_float,
    is_whole,
    keeps_values,
    without_nan,
)
from torchshim.data.translation.nodes import (
    Call,
    Node,
    as_numpy,
    as_tensor,
    by_numpy,
    by_torch,
    checked,
    in_range,
    reshaped,
)
from torchshim.data.translation.trace import Trace
from torchshim.data.translation.values import (
    ARRAYS,
    PYTHON_NUMBERS,
    Affine,
    Varying,
    derived,
    dtype_of,
    example_of,
    is_integer,
    shape_of,
)

Operator = Callable[..., Any]
Bounds = tuple[int, int]

COMPARISONS = {operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne}
_BITWISE = {operator.and_, operator.or_, operator.xor}
_EXACT = {operator.add, operator.sub, operator.mul, operator.truediv, *_BITWISE, *COMPARISONS}
_IN_PLACE: dict[object, Operator] = {
    operator.add: operator.iadd,
    operator.sub: operator.isub,
    operator.mul: operator.imul,
    operator.truediv: operator.itruediv,
}
_EXACT_IN_A_DOUBLE = 2**53
_HAS_WEAK_SCALARS = np.lib.NumpyVersion(np.__version__) >= "2.0.0"


def bounds_of(value: Any) -> Bounds | None:
    if isinstance(value, Varying):
        return value.bounds
    return (int(value), int(value)) if is_integer(value) else None


def _decided(compare: Operator, left: Bounds, right: Bounds) -> Bounds | None:
    outcomes = {compare(a, b) for a in left for b in right}
    overlap = left[0] <= right[1] and right[0] <= left[1] and len({*left, *right}) > 1
    is_open = len(outcomes) > 1 or (overlap and compare in (operator.eq, operator.ne))
    return None if is_open else (int(min(outcomes)),) * 2


def _bounds(apply: Operator, left: Bounds | None, right: Bounds | None) -> Bounds | None:
    if apply is operator.mod and right and right[0] > 0:
        return 0, right[1] - 1
    if left is None or right is None:
        return None
    if apply in COMPARISONS:
        return _decided(apply, left, right)
    if apply not in (operator.add, operator.sub, operator.mul, operator.floordiv):
        return None
    corners = [apply(a, b) for a in left for b in right]
    return min(corners), max(corners)


def _affine(apply: Operator, left: Any, right: Any) -> Affine | None:
    a, b = (x.affine if isinstance(x, Varying) else Affine(0, int(x)) for x in (left, right))
    if a is None or b is None:
        return None
    if apply in (operator.add, operator.sub):
        return Affine(apply(a.scale, b.scale), apply(a.offset, b.offset))
    if apply is operator.mul and not (a.scale and b.scale):
        return Affine(a.scale * b.offset + b.scale * a.offset, a.offset * b.offset)
    return None


def _note_range(trace: Trace, result: Varying, apply: Operator, left: Any, right: Any) -> None:
    if not (is_integer(example_of(left)) and is_integer(example_of(right))):
        return
    affine = _affine(apply, left, right)
    bounds = affine.bounds(trace.rows) if affine else _bounds(apply, *map(bounds_of, (left, right)))
    if bounds and is_integer(result.example):
        limits = torch.iinfo(dtype_of(result.example))
        if limits.min <= bounds[0] and bounds[1] <= limits.max:  # or else it may wrap around
            result.affine, result.bounds = affine, bounds
    elif apply in COMPARISONS and dtype_of(example_of(left)) == dtype_of(example_of(right)):
        result.bounds = bounds


def _aligned(node: Node, value: Varying, result: Any) -> Node:
    """Adds axes up to the result's rank, so that broadcasting leaves the batch axis alone."""
    shape = shape_of(value.example)
    missing = len(shape_of(result)) - len(shape)
    return reshaped(node, (1,) * missing + shape) if missing else node


def _in_torch(apply: Operator, operands: list[Any], result: Any) -> Call:
    examples = list(map(example_of, operands))
    examples = [each.item() if isinstance(each, np.generic) else each for each in examples]
    common = torch.result_type(*examples) if apply in COMPARISONS else result.dtype
    is_scaling = apply in (operator.mul, operator.truediv) and type(examples[1]) in (int, float)
    if common.is_complex or (is_short_float(common) and not is_scaling):
        raise NotNative(f"it computes in {common}", "Compute in float32, and convert last.")
    arguments: list[Any] = []
    for value, example in zip(operands, examples, strict=True):
        if isinstance(example, torch.Tensor):
            if is_whole(common) and not keeps_values(example.dtype, common):
                raise NotNative(f"it mixes {example.dtype} with {common}", "Convert one first.")
            if isinstance(value, Varying):
                node = as_tensor(cast(value.node, example.dtype, common))
                node = without_nan(node) if is_short_float(example.dtype) else node
                arguments.append(_aligned(node, value, result))
            else:
                arguments.append(example.to(common))
        elif isinstance(value, Varying) or isinstance(example, np.ndarray):
            raise NotNative(
                "it mixes a tensor with an array or number", "Make tensors of both first."
            )
        else:
            arguments.append(example)
    return by_torch(apply, *arguments)


def _in_numpy(apply: Operator, operands: list[Any], result: Any) -> Call:
    examples = list(map(example_of, operands))
    if any(isinstance(each, torch.Tensor) for each in examples) or result.dtype.kind == "c":
        raise NotNative("it mixes arrays with tensors or complex numbers", "Use tensors only.")
    arguments: list[Any] = []
    for value, example in zip(operands, examples, strict=True):
        if not isinstance(value, Varying):
            arguments.append(value)
            continue
        if not (_HAS_WEAK_SCALARS or shape_of(example)):
            raise NotNative("NumPy 1 picks the dtype of a number by its value", "Use NumPy 2.")
        node, source = value.node, dtype_of(example)
        if type(example) in PYTHON_NUMBERS:
            common = np.result_type(*examples) if apply in COMPARISONS else result.dtype
            node = cast_numbers(node, source, dtype_of(common.type()), True)
        elif apply not in COMPARISONS:
            node = cast(node, source, dtype_of(result), True)
        arguments.append(_aligned(as_numpy(node), value, result))
    return by_numpy(apply, *arguments)


def _nonzero(batch: Any) -> Any:
    if not batch.all():
        raise ZeroDivisionError("division by zero")
    return batch


def _in_python(apply: Operator, operands: list[Any], result: Any) -> Call:
    """Python's integers have no limit, so only those that are safe in 64 bits are accepted."""
    arguments, limit = [], _EXACT_IN_A_DOUBLE
    constants = [abs(each) for each in operands if type(each) is int]
    if apply is operator.mul and type(result) is int:
        limit = limit // max(*constants, 1) if constants else 2**26
    if max(constants, default=0) > _EXACT_IN_A_DOUBLE:
        raise NotNative("it computes with a very large integer")
    for value in operands:
        if not isinstance(value, Varying):
            arguments.append(value)
            continue
        node, source = as_numpy(value.node), dtype_of(value.example)
        if source == torch.int64 and max(map(abs, value.bounds or (limit + 1,))) > limit:
            node = in_range(node, -limit, limit)
        if source == torch.bool and type(result) is not bool:
            node = as_numpy(cast(node, source, torch.int64, True))
        arguments.append(node)
    if apply is operator.truediv and isinstance(arguments[1], Node):
        arguments[1] = checked(by_numpy(_nonzero, arguments[1], is_view=True))
    return by_numpy(apply, *arguments)


def _require_exact(apply: Operator, right: Any, result: Any) -> None:
    is_float = dtype_of(result).is_floating_point
    if apply in (operator.floordiv, operator.mod):
        # NumPy divides floats one by one, as Python does, but torch does not.
        is_positive = (is_integer(right) or type(right) is float) and right > 0
        is_exact = is_positive and not (is_float and torch.is_tensor(result))
    else:
        is_exact = apply in _EXACT
    if not is_exact:
        raise NotNative(f"`{apply.__name__}` is not known to give the same bits for a whole batch")


def _through_numpy(trace: Trace, apply: Operator, operands: list[Any], result: Any) -> Varying:
    """A tensor leaves arithmetic with an array on its right to NumPy, and wraps the result."""

    def as_array(value: Any) -> Any:
        if isinstance(value, Varying):
            return Varying(np.asarray(value.example), value.node)
        return trace.fixed(np.asarray(value))

    array = binary(trace, apply, *map(as_array, operands))
    if (
        apply in COMPARISONS
        or dtype_of(array.example) != result.dtype
        or result.dtype == torch.bool
    ):
        raise NotNative("it compares a tensor with an array", "Make tensors of both first.")
    return derived(result, array.node)


def binary(trace: Trace, apply: Operator, left: Any, right: Any) -> Any:
    operands = [
        each if isinstance(each, Varying) else trace.constant(each) for each in (left, right)
    ]
    result = apply(*map(example_of, operands))
    is_square = apply is operator.pow and type(operands[1]) is int and operands[1] == 2
    if is_square and isinstance(left, Varying) and isinstance(left.example, ARRAYS):
        apply, operands = operator.mul, [left, left]  # as both libraries compute it
    if not any(isinstance(each, Varying) for each in operands):
        return trace.fixed(result)
    for value in operands:
        dtype_of(example_of(value))
        if type(example_of(value)) in (list, tuple):
            raise NotNative("it computes with a list", "Make an array or a tensor of it first.")
    _require_exact(apply, operands[1], result)
    first, second = map(example_of, operands)
    if torch.is_tensor(first) and type(second) is np.ndarray and second.ndim:
        return _through_numpy(trace, apply, operands, result)
    in_library = _in_torch if isinstance(result, torch.Tensor) else _in_numpy
    node = (_in_python if type(result) in PYTHON_NUMBERS else in_library)(apply, operands, result)
    if apply in _IN_PLACE and isinstance(left, Varying) and shape_of(first) == shape_of(result):
        node = dataclasses.replace(node, in_place=_IN_PLACE[apply] if shape_of(result) else None)
    value = derived(result, pictures.in_table(apply, operands[0], operands[1], result) or node)
    _note_range(trace, value, apply, *operands)
    return value


def in_place(trace: Trace, apply: Operator, target: Varying, other: Any) -> Varying:
    """Translates `+=` and the other in-place operators, for an array or a tensor."""
    target.require_own()
    if isinstance(
        example_of(other), np.ndarray if torch.is_tensor(target.example) else torch.Tensor
    ):
        raise NotNative("it mixes a tensor with an array in place", "Write `x = x + y`.")
    result = binary(trace, apply, target, other)
    other = copy.copy(other.example) if isinstance(other, Varying) else trace.constant(other)
    getattr(operator, f"i{apply.__name__.rstrip('_')}")(target.example, other)
    source, wanted = dtype_of(result.example), dtype_of(target.example)
    target.overwrite(cast(result.node, source, wanted, isinstance(target.example, np.ndarray)))
    return target


def unary(trace: Trace, apply: Operator, value: Any) -> Any:
    """For `-`, `+`, `~` and `abs`."""
    if not isinstance(value, Varying):
        return trace.fixed(apply(trace.constant(value)))
    result, dtype = apply(value.example), dtype_of(value.example)
    if type(value.example) is int and apply is operator.neg:
        return binary(trace, operator.sub, 0, value)
    if dtype.is_complex or type(value.example) is bool:
        raise NotNative(f"it negates {dtype} values")
    if isinstance(result, torch.Tensor):
        return derived(result, by_torch(apply, as_tensor(value.node), is_view=True), value)
    is_limited = type(result) is int and not isinstance(value.example, ARRAYS)
    node = in_range(value.node, -(2**62), 2**62) if is_limited else as_numpy(value.node)
    return derived(result, by_numpy(apply, node))


def extreme(trace: Trace, choose: Operator, left: Any, right: Any) -> Any:
    """`min` or `max` of two of Python's integers."""
    if not type(example_of(left)) is type(example_of(right)) is int:
        raise NotNative(f"`{choose.__name__}` branches on the row")
    a, b = bounds_of(left), bounds_of(right)
    if a and b and (a[1] <= b[0] or b[1] <= a[0]):
        return left if (a[1] <= b[0]) == (choose is min) else right
    arguments = (as_numpy(x.node) if isinstance(x, Varying) else x for x in (left, right))
    node = by_numpy(np.minimum if choose is min else np.maximum, *arguments)
    return Varying(choose(example_of(left), example_of(right)), node)
