"""An archive holds copies of the parts of torch that it calls. This calls torch's own instead."""

from __future__ import annotations

import builtins
import inspect
from typing import Any

import torch

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.editing import Replacements, copy_of, rewrite
from torchshim.migrate.decompile.ir import (
    Block,
    Effect,
    Function,
    Op,
    Program,
    Var,
    constant,
    expression,
)
from torchshim.migrate.decompile.passes.normal_form import freeze_constant_lists
from torchshim.migrate.decompile.passes.simplifying import simplify
from torchshim.migrate.decompile.reading import plain_name

_MODULES = {
    "torch.nn.functional": ("F", torch.nn.functional),
    "torch.functional": ("torch", torch),
    "torch.nn.utils.rnn": ("nn.utils.rnn", torch.nn.utils.rnn),
}
_CONTEXTS = {
    "torch.autograd.grad_mode.no_grad": ("torch.no_grad", torch.no_grad),
    "torch.amp.autocast_mode.autocast": ("torch.autocast", torch.autocast),
    "torch.autograd.profiler.record_function": (
        "torch.profiler.record_function",
        torch.profiler.record_function,
    ),
}
_PARTS_OF_UNIQUE = ("_return_output", "_return_counts", "_return_inverse")
_REQUIRED = inspect.Parameter.empty
_ASSERTION = "AssertionError: "


def _defaults_of(target: Any, archived: Function) -> dict[str, Any]:
    """By parameter. Functions that dispatch on a flag, as pooling does, hide their signature."""
    if "boolean_dispatch" in target.__qualname__:
        names = (var.hint for var in archived.body.inputs if syntax.is_plain_name(var.hint))
        return {name: archived.defaults.get(name, _REQUIRED) for name in names}
    return {name: each.default for name, each in inspect.signature(target).parameters.items()}


def _is_default(var: Var, default: Any) -> bool:
    """TorchScript repeats a number for each dimension."""
    return var.equals(default) or (
        isinstance(var.constant, list)
        and bool(var.constant)
        and all(item == default for item in var.constant)
    )


def _call_text(
    spelling: str, defaults: dict[str, Any], given: dict[str, Var]
) -> tuple[str, list[str]] | None:
    """A template for the call, and the names of the arguments that it passes."""
    required = [name for name, default in defaults.items() if default is _REQUIRED]
    if not set(required) <= given.keys() <= defaults.keys():
        return None
    optional = [
        name
        for name, default in defaults.items()
        if name in given and name not in required and not _is_default(given[name], default)
    ]
    arguments = [f"_{index}" for index in range(len(required))]
    arguments += [f"{name}=_{index}" for index, name in enumerate(optional, len(required))]
    return f"{spelling}({', '.join(arguments)})", required + optional


def _call(
    op: Op, spelling: str, defaults: dict[str, Any], given: dict[str, Var], result: Var
) -> Op | None:
    if (found := _call_text(spelling, defaults, given)) is None:
        return None
    template, names = found
    template = f"list({template})" if result.type.kind == "List" else template
    inputs = [given[name] for name in names]
    call = expression(template, inputs, result, effect=Effect.WRITES, source=op.source)
    call.attributes["dtypes"] = [index for index, name in enumerate(names) if name == "dtype"]
    return call


def _public_call(op: Op, function: Function) -> Op | None:
    home, _, name = function.qualified_name.rpartition(".")
    prefix, module = _MODULES.get(home, ("", None))
    name = name.removeprefix("_") if "pool" in name or name == "_interpolate" else name
    name = "unique" if name in _PARTS_OF_UNIQUE else name
    target = None if name.startswith("_") else getattr(module, name, None)
    given = {var.hint: value for var, value in zip(function.body.inputs, op.inputs, strict=True)}
    # A script never rescales embeddings, and old ones rounded interpolated sizes another way.
    differs = not given.get("max_norm", constant(None)).equals(None) or (
        name == "interpolate" and "antialias" not in given
    )
    if not inspect.isfunction(target) or differs:
        return None
    return _call(op, f"{prefix}.{name}", _defaults_of(target, function), given, op.outputs[0])


def _holds_tensors(body: Block) -> bool:
    inputs = (var for block in body.nested() for op in block.ops for var in op.inputs)
    return any(isinstance(var.constant, torch.Tensor) for var in (*inputs, *body.outputs))


def _replace_call(op: Op, replacements: Replacements) -> list[Op] | None:
    function: Function = op.attributes["function"]
    # In a module's method, constant tensors can become buffers.
    must_inline = _holds_tensors(function.body)
    if not must_inline and not function.qualified_name.startswith("torch."):
        return None
    body = copy_of(function.body, op.inputs)
    for inner in body.walk():
        inner.source = op.source or inner.source
    simplify(body)
    size = sum(inner.kind != "prim::ListConstruct" for inner in body.walk())
    if size > 1 and not must_inline and (call := _public_call(op, function)):
        return [call]
    if size > 4 and not must_inline:
        return None
    for inner in body.walk():
        for var in inner.outputs:
            var.hint = op.outputs[0].hint if var is body.outputs[0] else ""
    replacements[op.outputs[0]] = body.outputs[0]
    return body.ops


def _name_exception(op: Op) -> None:
    """Leaves the message as the only input, and the class's name as an attribute."""
    message, *rest = op.inputs
    qualified = rest[0].constant if rest else None
    name = qualified.rpartition(".")[2] if isinstance(qualified, str) else "RuntimeError"
    joined = message.made_by("aten::add")
    is_assert = not isinstance(qualified, str)
    if is_assert and isinstance(message.constant, str) and message.constant.startswith(_ASSERTION):
        message = constant(message.constant.removeprefix(_ASSERTION))
    elif is_assert and joined is not None and joined.inputs[0].equals(_ASSERTION):
        message = joined.inputs[1]
    else:
        is_assert = False
    known = getattr(builtins, name, None)
    is_builtin = isinstance(known, type) and issubclass(known, BaseException)
    op.inputs, op.operator = [message], None
    op.attributes = {
        "name": "AssertionError" if is_assert else name,
        "is_builtin": is_builtin,
        "is_assert": is_assert,
    }


def _check_for_classes(op: Op) -> list[Op] | None:
    """An `isinstance` that tells the archive's own classes, enums or named tuples apart."""
    declared = {type.name: type for type in op.inputs[0].type.parts() if type.name}
    wanted = [declared.get(plain_name(text)) for text in op.attributes["types"]]
    classes = [constant(type, type) for type in wanted if type is not None]
    if not classes or len(classes) < len(wanted):
        return None
    template = f"isinstance(_0, {' | '.join(f'_{n + 1}' for n in range(len(classes)))})"
    return [expression(template, [op.inputs[0], *classes], *op.outputs, source=op.source)]


def _rule(op: Op, replacements: Replacements) -> list[Op] | None:
    if op.kind == "prim::CallFunction":
        return _replace_call(op, replacements)
    if op.kind == "prim::RaiseException" and not op.attributes:
        _name_exception(op)
    if op.kind == "prim::isinstance":
        return _check_for_classes(op)
    cls = op.inputs[0].type.cls if op.kind == "prim::CallMethod" else None
    if cls and cls.qualified_name in _CONTEXTS and op.attributes["name"] == "__init__":
        names = (var.hint for var in cls.methods["__init__"].body.inputs[1:])
        given = dict(zip(names, op.inputs[1:], strict=True))
        context = Var(op.inputs[0].type._replace(kind="Any", cls=None))
        spelling, target = _CONTEXTS[cls.qualified_name]
        defaults = _defaults_of(target, cls.methods["__init__"])
        if call := _call(op, spelling, defaults, given, context):
            replacements[op.inputs[0]] = context
            return [call]
    return None


def call_torch_itself(program: Program) -> None:
    # Functions are listed after those that they call.
    for function in dict.fromkeys([*program.free_functions, *program.functions]):
        rewrite(function.body, _rule)
        simplify(function.body)
        freeze_constant_lists(function)
