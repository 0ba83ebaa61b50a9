"""Rewrites the calls that torch's compiler rejects, or to which it gives another meaning."""

from __future__ import annotations

import ast
import enum
import inspect
import math
import typing
from collections.abc import Callable
from typing import Any

import torch

from torchshim.compat.compiler.annotations import alternatives, checked_type
from torchshim.compat.compiler.scope import UNKNOWN, Scope, expression, placed

_WHITE_SPACE = " \t\n\v\f\r"
_CASTS = {"bool": "_0.to(_torch_.bool)", "bfloat16": "_0.to(_torch_.bfloat16)"}
# In TorchScript these take one list, where Python takes `*tensors`.
_TAKE_A_LIST = (
    *(torch.einsum, torch.meshgrid, torch.broadcast_tensors),
    *(torch.block_diag, torch.cartesian_prod),
)


def _keywords(call: ast.Call) -> dict[str | None, ast.expr]:
    return {each.arg: each.value for each in call.keywords}


def _extreme(call: ast.Call, scope: Scope) -> ast.expr | None:
    """Swaps the arguments of `min` or `max`.

    If one is NaN, Python returns the first argument and TorchScript the second.
    """
    name = scope.meaning(call.func).__name__
    call.func = expression(f"_torch_.ops.prim.{name}", call)
    if len(call.args) != 2 or call.keywords:
        return None
    if any(map(scope.is_pure, call.args)) and (
        all(map(scope.is_pure, call.args)) or any(isinstance(a, ast.Constant) for a in call.args)
    ):
        return expression("_0(_2, _1)", call, call.func, *call.args)
    return expression("_0(*(_1, _2)[::-1])", call, call.func, *call.args)


def _round(call: ast.Call, scope: Scope) -> ast.expr | None:
    """TorchScript's `round` takes no number of digits, and always gives a float."""
    match call.args:
        case [number]:
            return expression("int(round(_0))", call, number)
        case [number, ast.Constant(0)]:
            return expression("round(_0)", call, number)
    return None


def _length(call: ast.Call, scope: Scope) -> ast.expr | None:
    match call.args:
        case [ast.Call(ast.Name("range"), [_, _, _] as bounds)]:
            return expression("_torch_.ops.aten.__range_length(_0, _1, _2)", call, *bounds)
    call.func = (
        call.func if ast.unparse(call.func) == "len" else expression("_torch_.ops.aten.len", call)
    )
    return None


def _instance_check(call: ast.Call, scope: Scope) -> ast.expr | None:
    value, wanted = call.args
    classes = wanted.elts if isinstance(wanted, ast.Tuple) else alternatives(wanted)
    types = [checked_type(each, scope) for each in classes]
    call.args = [value, types[0] if len(types) == 1 else placed(ast.Tuple(types, ast.Load()), call)]
    return None


def _device(call: ast.Call, scope: Scope) -> ast.expr | None:
    """Python's `torch.device` also accepts a device, while TorchScript's needs a string."""
    if len(call.args) != 1 or isinstance(call.args[0], ast.Constant):
        return None
    return scope.with_values("_torch_.device(_0) if isinstance(_0, str) else _0", call, *call.args)


def _enum_member(call: ast.Call) -> ast.expr | None:
    """The decompiler lets a caller pass a member's value, which TorchScript converts by itself."""
    match call.args:
        case [ast.Call(ast.Name("getattr"), [member, ast.Constant("value"), _])]:
            return member
    return None


def _tensor(call: ast.Call, scope: Scope) -> ast.expr | None:
    """TorchScript rounds floats to float32 before it gives them the dtype that was asked for."""
    options = _keywords(call)
    dtype = options.get("dtype")
    if len(call.args) != 1 or dtype is None or "requires_grad" in options:
        return None
    if scope.meaning(dtype) not in (torch.float64, UNKNOWN):
        return None
    device = options.get("device", expression("None", call))
    exact = "_torch_.scalar_tensor(_0, dtype=_1, device=_2)"
    usual = "_torch_.tensor(_0, dtype=_1, device=_2)"
    listed = "_torch_.cat([_torch_.full([1], each, dtype=_1, device=_2) for each in _0])"
    text = f"{exact} if isinstance(_0, float) else "
    text += f"(({listed} if len(_0) > 0 else {usual}) if isinstance(_0, List[float]) else {usual})"
    return scope.with_values(text, call, call.args[0], dtype, device)


def _gradients(call: ast.Call, scope: Scope) -> ast.expr | None:
    """Converts the arguments of `autograd.grad` and `backward` to the lists TorchScript needs."""
    listed = "[_0] if isinstance(_0, Tensor) else _0"
    call.args[:2] = [
        each if isinstance(each, ast.List) else scope.with_values(listed, each, each)
        for each in call.args[:2]
    ]
    optional = "_torch_.jit.annotate(List[Optional[Tensor]], {})"
    for keyword in (k for k in call.keywords if k.arg in ("grad_outputs", "grad_tensors")):
        if isinstance(keyword.value, ast.List):
            keyword.value = expression(optional.format("_0"), call, keyword.value)
        else:
            one, many = optional.format("[_0]"), optional.format("[each for each in _0]")
            text = f"{one} if isinstance(_0, Tensor) else "
            text += f"({many} if isinstance(_0, List[Tensor]) else _0)"
            keyword.value = scope.with_values(text, call, keyword.value)
    return None


def _renamed(text: str, count: int) -> Callable[[ast.Call, Scope], ast.expr | None]:
    def rule(call: ast.Call, scope: Scope) -> ast.expr | None:
        fits = len(call.args) == count and not call.keywords
        return expression(text, call, *call.args) if fits else None

    return rule


_RULES: dict[Any, Callable[[ast.Call, Scope], ast.expr | None]] = {
    min: _extreme,
    max: _extreme,
    round: _round,
    len: _length,
    isinstance: _instance_check,
    torch.device: _device,
    tuple: _renamed("list(_0)", 1),  # a TorchScript tuple needs a fixed length
    sorted: _renamed("sorted(list(_0))", 1),  # the argument may be a dict
    math.trunc: _renamed("int(_0)", 1),
    torch.tensor: _tensor,
    torch.autograd.grad: _gradients,
    torch.autograd.backward: _gradients,
    torch.enable_grad: _renamed("_runtime_.enable_grad()", 0),
    torch.inference_mode: _renamed("_torch_.no_grad()", 0),
    torch.is_autocast_enabled: _renamed(
        "_torch_.is_autocast_cpu_enabled() if _0 == 'cpu' else _torch_.is_autocast_enabled()", 1
    ),
}


def _method_call(call: ast.Call, owner: ast.expr, name: str, scope: Scope) -> ast.expr | None:
    if isinstance(scope.meaning(owner), torch._ops.OpOverloadPacket):
        call.func = owner  # the compiler chooses the overload by the arguments' types
    elif name in _CASTS and not call.args and not call.keywords:
        return expression(_CASTS[name], call, owner)
    elif name == "nonzero" and getattr(_keywords(call).get("as_tuple"), "value", None) is True:
        return expression("_torch_.where(_0)", call, *(call.args or [owner]))
    elif name == "strip" and [getattr(each, "value", "") for each in call.args] == [_WHITE_SPACE]:
        # libtorch writes a carriage return in a way that it cannot read, so it is made at run time.
        text = "_0.strip(' \\t\\n\\v\\f' + chr(13 + 0 * len([_0])))"
        return scope.with_values(text, call, owner)
    return None


def _floats_for_ints(call: ast.Call, function: Any) -> None:
    """The compiler does not take `1` for a parameter of a Python function that is a float."""
    try:
        hints, names = typing.get_type_hints(function), inspect.signature(function).parameters
    except (NameError, TypeError, AttributeError):
        return
    for name, given in [*zip(names, call.args, strict=False), *_keywords(call).items()]:
        number = given.operand if isinstance(given, ast.UnaryOp) else given
        is_int = isinstance(number, ast.Constant) and type(number.value) is int
        if is_int and hints.get(str(name)) in (float, float | None):
            number.value = float(number.value)  # type: ignore[attr-defined]


def rewritten_call(call: ast.Call, scope: Scope) -> ast.expr:
    callee = scope.meaning(call.func)
    if callee is UNKNOWN:
        is_method = isinstance(call.func, ast.Attribute)
        return (is_method and _method_call(call, call.func.value, call.func.attr, scope)) or call  # type: ignore[attr-defined]
    if rule := next((rule for known, rule in _RULES.items() if known is callee), None):
        return rule(call, scope) or call
    if isinstance(callee, enum.EnumMeta):
        return _enum_member(call) or call
    if any(callee is each for each in _TAKE_A_LIST):
        call.args = [each.value if isinstance(each, ast.Starred) else each for each in call.args]
    elif inspect.isfunction(callee):
        _floats_for_ints(call, callee)
    return call
