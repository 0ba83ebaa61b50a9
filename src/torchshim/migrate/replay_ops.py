"""TorchScript's operators on numbers, lists and sizes, in forms that keep sizes symbolic."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

Operators = dict[str, Callable[..., Any]]


class Size:
    """A trace does arithmetic on sizes through tensors. This one stays a number while it can."""

    def __init__(self, number: Any, tensor: torch.Tensor | None = None) -> None:
        self.number = number
        self.original = tensor

    def tensor(self) -> torch.Tensor:
        if self.original is not None:
            return self.original
        if isinstance(self.number, torch.SymInt):
            return torch.scalar_tensor(self.number, dtype=torch.int64)  # type: ignore[arg-type]
        return torch.tensor(self.number)


def materialized(value: Any) -> Any:
    """The value with a tensor for each Size. A container without one stays the same object."""
    if isinstance(value, Size):
        return value.tensor()
    if isinstance(value, (list, tuple)):
        items = [materialized(item) for item in value]
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    if isinstance(value, dict) and any(materialized(v) is not v for v in value.values()):
        return {key: materialized(item) for key, item in value.items()}
    return value


def _divide_sizes(a: Any, b: Any, rounding: str | None = None) -> Any:
    if rounding is None:
        return NotImplemented
    return a // b if rounding == "floor" or (a >= 0 and b > 0) else NotImplemented


ON_SIZES: Operators = {
    "aten::add": lambda a, b, alpha=1: a + alpha * b,
    "aten::sub": lambda a, b, alpha=1: a - alpha * b,
    "aten::rsub": lambda a, b, alpha=1: b - alpha * a,
    "aten::mul": operator.mul,
    "aten::neg": operator.neg,
    "aten::floor_divide": operator.floordiv,
    "aten::remainder": operator.mod,
    "aten::div": _divide_sizes,
    "aten::detach": lambda a: a,
}

# Whatever their first argument is: libtorch would read its data, or fix its sizes.
ON_ANYTHING: Operators = {
    "aten::Int": lambda x: torch.sym_int(_number(x)),
    "aten::IntImplicit": lambda x: torch.sym_int(_number(x)),
    "aten::Float": lambda x: torch.sym_float(_number(x)),
    "aten::FloatImplicit": lambda x: torch.sym_float(_number(x)),
    "aten::ScalarImplicit": lambda x: _number(x),
    "aten::item": lambda x: _number(x),
    "aten::Bool": lambda x: bool(_number(x)),
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "prim::NumToTensor": lambda n: (
        Size(n) if is_integer(n) else torch.tensor(n, dtype=_dtype_of(n))
    ),
    "prim::unchecked_cast": lambda x: x,
    "aten::_unwrap_optional": lambda x: x,
    "aten::wait": lambda result: result,
    "prim::TupleConstruct": lambda *items: items,
    "prim::ListConstruct": lambda *items: list(items),
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::TupleIndex": operator.getitem,
    "prim::Uninitialized": lambda: None,
    "aten::warn": lambda *_: None,
    "prim::Print": lambda *_: None,
    "aten::format": lambda text, *parts: text.format(*parts),
}


def _convolution(x: Any, *args: Any) -> Any:
    """Traces hold a private form, whose last arguments only steer cuDNN."""
    return torch.ops.aten.convolution(x, *args[:8])


ON_TENSORS: Operators = {
    "aten::size": lambda x, *dim: x.size(*dim) if dim else list(x.shape),
    "prim::shape": lambda x: list(x.shape),
    "aten::stride": lambda x, *dim: x.stride(*dim) if dim else list(x.stride()),
    "aten::len": lambda x: x.shape[0],
    "aten::dim": lambda x: x.dim(),
    "aten::numel": lambda x: x.numel(),
    "aten::_convolution": _convolution,
    "prim::data": lambda x: x.detach(),
    "prim::tolist": lambda x, *_: x.tolist(),
}


def _extreme(pick: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*numbers: Any) -> Any:
        best, *rest = numbers[0] if len(numbers) == 1 else numbers
        for number in rest:
            best = pick(best, number)
        return best

    return extreme


def _returning_self(method: str) -> Callable[..., Any]:
    def call(container: Any, *args: Any) -> Any:
        getattr(container, method)(*args)
        return container

    return call


def _tensor(data: Any, dtype: int | None = None, device: Any = None, *_: Any) -> Any:
    made = torch.tensor(data, device=device)
    return made if dtype is None else torch.ops.aten.to.dtype(made, dtype)


# When no argument is a tensor. Through torch.ops, a list would be copied before it is changed.
ON_PLAIN_VALUES: Operators = {
    **{
        f"aten::{name}": getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "floordiv", "eq", "ne", "lt", "le", "gt", "ge")
    },
    **{f"aten::{name}": _returning_self(name) for name in ("append", "extend", "insert", "clear")},
    **{f"aten::{name}": _returning_self(name) for name in ("reverse", "update")},
    "aten::add_": operator.iadd,
    "aten::div": operator.truediv,
    "aten::remainder": operator.mod,
    "aten::floor": math.floor,
    "aten::ceil": math.ceil,
    "aten::sqrt": torch.sym_sqrt,
    "aten::pow": lambda a, b: torch.sym_float(a) ** b,
    "aten::__not__": torch.sym_not,
    "aten::__and__": operator.and_,
    "aten::__or__": operator.or_,
    "aten::__range_length": lambda start, stop, step: torch.sym_max(0, -((start - stop) // step)),
    "aten::__derive_index": lambda index, start, step: start + index * step,
    "prim::abs": abs,
    "prim::min": _extreme(torch.sym_min),
    "prim::max": _extreme(torch.sym_max),
    "aten::len": len,
    "aten::list": list,
    "aten::copy": lambda container: container.copy(),
    "aten::slice": lambda items, start, end, step: items[start:end:step],
    "aten::pop": lambda container, *key: container.pop(*key),
    "aten::__getitem__": operator.getitem,
    "aten::__contains__": operator.contains,
    "aten::_set_item": _returning_self("__setitem__"),
    "aten::Delete": operator.delitem,
    "aten::keys": list,
    "aten::values": lambda table: list(table.values()),
    "aten::items": lambda table: list(table.items()),
    "aten::get": dict.get,
    "aten::tensor": _tensor,
    "aten::as_tensor": _tensor,
}


def is_integer(value: Any) -> bool:
    return isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)


def _dtype_of(number: Any) -> torch.dtype:
    return torch.bool if isinstance(number, (bool, torch.SymBool)) else torch.float64


def _number(value: Any) -> Any:
    if isinstance(value, Size):
        return value.number
    return value.item() if isinstance(value, torch.Tensor) else value
