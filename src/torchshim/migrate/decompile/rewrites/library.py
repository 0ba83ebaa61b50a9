"""Replaces calls of the archive's copies of torch functions by calls of torch's own."""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any

import torch

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.ir import (
    Block,
    Call,
    Function,
    Op,
    Program,
    Raise,
    TypeCheck,
    Var,
    constant,
)
from torchshim.migrate.decompile.ir_edits import Replacements, copy_of, rewrite
from torchshim.migrate.decompile.ir_reader import plain_name
from torchshim.migrate.decompile.rewrites.normal_form import freeze_constant_lists
from torchshim.migrate.decompile.rewrites.simplification import simplify

# The public module for each one that an archive has functions from, and for each context manager.
_MODULES = {
    "torch.nn.functional": torch.nn.functional,
    "torch.functional": torch,
    "torch.nn.utils.rnn": torch.nn.utils.rnn,
}
_CONTEXTS = {
    "torch.autograd.grad_mode.no_grad": torch,
    "torch.autograd.grad_mode.enable_grad": torch,
    "torch.amp.autocast_mode.autocast": torch,
    "torch.autograd.profiler.record_function": torch.profiler,
}
_PARTS_OF_UNIQUE = ("_return_output", "_return_counts", "_return_inverse")
_REQUIRED = inspect.Parameter.empty
_ASSERTION = "AssertionError: "


def _defaults_of(target: Any, archived: Function) -> dict[str, Any]:
    """Each parameter's default. Functions that dispatch on a flag hide their signature."""
    if "boolean_dispatch" in target.__qualname__:
        names = (var.hint for var in archived.body.inputs if syntax.is_plain_name(var.hint))
        return {name: archived.defaults.get(name, _REQUIRED) for name in names}
    return {name: each.default for name, each in inspect.signature(target).parameters.items()}


def _is_default(var: Var, default: Any) -> bool:
    """Also true for a list that repeats the default, as TorchScript makes for each dimension."""
    return var.equals(default) or (
        isinstance(var.constant, list)
        and bool(var.constant)
        and all(item == default for item in var.constant)
    )


def _call(
    op: Op, module: ModuleType, name: str, archived: Function, given: dict[str, Var], result: Var
) -> Op | None:
    """Passes only the arguments that differ from their defaults."""
    defaults = _defaults_of(getattr(module, name), archived)
    required = [name for name, default in defaults.items() if default is _REQUIRED]
    if not set(required) <= given.keys() <= defaults.keys():
        return None
    optional = [
        name
        for name, default in defaults.items()
        if name in given and name not in required and not _is_default(given[name], default)
    ]
    parameters = (*required, *optional)
    call = Call("py::call", [given[key] for key in parameters], [result], source=op.source)
    call.module, call.name = module.__name__, name
    call.parameters, call.positional = parameters, len(required)
    return call


def _public_call(op: Op, function: Function) -> Op | None:
    home, _, name = function.qualified_name.rpartition(".")
    module = _MODULES.get(home)
    name = name.removeprefix("_") if "pool" in name or name == "_interpolate" else name
    name = "unique" if name in _PARTS_OF_UNIQUE else name
    target = None if name.startswith("_") else getattr(module, name, None)
    given = {var.hint: value for var, value in zip(function.body.inputs, op.inputs, strict=True)}
    # A script never rescales embeddings, and old ones rounded interpolated sizes another way.
    differs = not given.get("max_norm", constant(None)).equals(None) or (
        name == "interpolate" and "antialias" not in given
    )
    if module is None or not function.is_stock or not inspect.isfunction(target) or differs:
        return None
    return _call(op, module, name, function, given, op.outputs[0])


def _holds_tensors(body: Block) -> bool:
    inputs = (var for block in body.nested() for op in block.ops for var in op.inputs)
    return any(isinstance(var.constant, torch.Tensor) for var in (*inputs, *body.outputs))


def _replace_call(op: Op, replacements: Replacements) -> list[Op] | None:
    (function,) = op.callees
    # In a module's method, constant tensors can become buffers.
    must_inline = _holds_tensors(function.body)
    # Only a copy of a layer's hook takes a module. Such a function could not be scripted again.
    must_inline |= any(var.type.cls and var.type.cls.is_module for var in function.body.inputs)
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


def _named_exception(op: Op) -> Op:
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
    name = "AssertionError" if is_assert else name
    return Raise(op.kind, [message], [], source=op.source, name=name, is_assert=is_assert)


def _check_for_classes(op: TypeCheck) -> list[Op] | None:
    """An `isinstance` that tells the archive's own classes, enums or named tuples apart."""
    declared = {type.name: type for type in op.inputs[0].type.parts() if type.name}
    wanted = [declared.get(plain_name(text)) for text in op.types]
    classes = [constant(type, type) for type in wanted if type is not None]
    if not classes or len(classes) < len(wanted):
        return None
    return [Op("py::isinstance", [op.inputs[0], *classes], op.outputs, source=op.source)]


def _rule(op: Op, replacements: Replacements) -> list[Op] | None:
    if op.kind == "prim::CallFunction":
        return _replace_call(op, replacements)
    if op.kind == "prim::RaiseException" and not isinstance(op, Raise):
        return [_named_exception(op)]
    if isinstance(op, TypeCheck):
        return _check_for_classes(op)
    cls = op.inputs[0].type.cls if op.kind == "prim::CallMethod" else None
    if cls and cls.qualified_name in _CONTEXTS and op.name == "__init__":
        names = (var.hint for var in cls.methods["__init__"].body.inputs[1:])
        given = dict(zip(names, op.inputs[1:], strict=True))
        context = Var(op.inputs[0].type._replace(kind="Any", cls=None))
        module = _CONTEXTS[cls.qualified_name]
        if call := _call(op, module, cls.name, cls.methods["__init__"], given, context):
            replacements[op.inputs[0]] = context
            return [call]
    return None


def call_torch_itself(program: Program) -> None:
    # Functions are listed after those that they call.
    for function in dict.fromkeys([*program.free_functions, *program.functions]):
        rewrite(function.body, _rule)
        simplify(function.body)
        freeze_constant_lists(function)
