"""Conversions between numbers and tensors, the properties of tensors and devices, and modes."""

from __future__ import annotations

import ast

import torch

from torchshim.migrate.decompile.ir import Op, Type, Var
from torchshim.migrate.decompile.syntax import call, literal, statement, template

_ATTRIBUTES = (
    *("dtype", "device", "layout", "requires_grad", "data", "grad", "itemsize", "nbytes", "name"),
    *("is_cpu", "is_cuda", "is_ipu", "is_maia", "is_meta", "is_mkldnn", "is_mps", "is_mtia"),
    *("is_nested", "is_quantized", "is_sparse", "is_sparse_csr", "is_vulkan", "is_xla", "is_xpu"),
    *("type", "index"),
)
_METHODS = ("dim", "numel", "element_size", "storage_offset", "get_device", "cpu", "cuda", "item")
_ON_TENSORS_AND_DEVICES = {
    **{f"prim::{name}": f"_0.{name}" for name in _ATTRIBUTES},
    "aten::is_leaf": "_0.is_leaf",
    **{f"aten::{name}": f"_0.{name}()" for name in _METHODS},
    # `len` would fix a size that an export keeps symbolic.
    "aten::len": "_0.shape[0]",
    "aten::IntImplicit": "_0.item()",
    "aten::ScalarImplicit": "_0.item()",
    "aten::FloatImplicit": "float(_0)",
    "aten::ComplexImplicit": "complex(_0)",
    "prim::tolist": "_0.tolist()",
    "prim::abs": "_0.abs()",
    "aten::_no_grad_zero_": "nn.init.zeros_(_0)",
    "aten::_no_grad_fill_": "nn.init.constant_(_0, _1)",
    "aten::_no_grad_normal_": "nn.init.normal_(_0, _1, _2, generator=_3)",
    "aten::_no_grad_uniform_": "nn.init.uniform_(_0, _1, _2, generator=_3)",
}
_MODES = {
    "aten::is_grad_enabled": "torch.is_grad_enabled()",
    "aten::is_autocast_enabled": "torch.is_autocast_enabled()",
    "aten::is_autocast_cpu_enabled": "torch.is_autocast_enabled('cpu')",
    "aten::get_autocast_dtype": "torch.get_autocast_dtype(_0)",
    "aten::_get_cpu_capability": "torch.backends.cpu.get_cpu_capability()",
    "aten::is_scripting": "True",
    "aten::has_torch_function": "False",
    "aten::_get_tracing_state": "False",
    "aten::initial_seed": "_0.initial_seed()",
    "aten::seed": "_0.seed()",
}
_SIZES = {
    "aten::size": ("_0.shape", "_0.shape[_1]"),
    "aten::sym_size": ("_0.shape", "_0.shape[_1]"),
    "prim::shape": ("_0.shape",),
    "aten::stride": ("_0.stride()", "_0.stride(_1)"),
    "aten::sym_stride": ("_0.stride()", "_0.stride(_1)"),
}
_CASTS = {"aten::Int": "Int", "aten::Float": "Float", "aten::Bool": "Bool"}
# Python converts data straight to the requested dtype. TorchScript first makes these dtypes.
_FIRST_DTYPES = {"Int": torch.int64, "Bool": torch.bool}
_SAME_WHEN_DIRECT = {
    "Int": (torch.int64, torch.float32, torch.float64, torch.bool),
    "Float": (torch.float32,),
    "Bool": (torch.bool, torch.int64, torch.float32, torch.float64),
    "Complex": (),
    "Number": (),
}


def gives_sizes(op: Op) -> bool:
    return op.kind in _SIZES and len(op.inputs) == 1


def _cast(op: Op, args: list[ast.expr]) -> ast.expr:
    wanted, (given,) = _CASTS[op.kind], op.inputs
    if given.type.kind == wanted:
        return args[0]
    if wanted == "Float" and isinstance(given.constant, int):
        return literal(float(given.constant))
    return template(f"{wanted.lower()}(_0)", *args)


def _number_to_tensor(op: Op, args: list[ast.expr]) -> ast.expr:
    kind = op.inputs[0].type.kind
    if kind == "Float":
        return template("torch.tensor(_0, dtype=torch.float64)", *args)
    return template("torch.tensor(_0)" if kind in _FIRST_DTYPES else "number_to_tensor(_0)", *args)


def _innermost(type: Type) -> Type:
    return _innermost(type.items[0]) if type.kind == "List" else type


def _may_be_empty(data: Var) -> bool:
    if data.type.kind != "List":
        return False
    if data.is_constant:
        return torch.tensor(data.constant).numel() == 0
    # A list that has a name may have lost its items since.
    made = None if data.hint else data.made_by("prim::ListConstruct")
    return made is None or not made.inputs or any(map(_may_be_empty, made.inputs))


def _tensor(op: Op, args: list[ast.expr]) -> ast.expr | ast.stmt:
    data, dtype = op.inputs[:2]
    names = ("dtype", "device", "requires_grad")
    keywords = {
        name: arg
        for name, var, arg in zip(names, op.inputs[1:], args[1:], strict=False)
        if not (var.equals(None) or var.equals(False))
    }
    if data.type.kind == "Tensor":
        return call(template("torch.as_tensor"), args[:1], keywords)
    item = _innermost(data.type).kind
    if item not in _SAME_WHEN_DIRECT:
        return statement("raise TypeError('Input must be of ints, floats, or bools')")
    first = {}
    if item in _FIRST_DTYPES and _may_be_empty(data):
        first["dtype"] = literal(_FIRST_DTYPES[item])
    if dtype.equals(None) or dtype.constant in _SAME_WHEN_DIRECT[item]:
        return call(template("torch.tensor"), args[:1], first | keywords)
    requires_grad = keywords.pop("requires_grad", None)
    made = call(template("torch.tensor"), args[:1], first)
    cast = call(template("_0.to", made), [], keywords)
    return cast if requires_grad is None else template("_0.requires_grad_(_1)", cast, requires_grad)


def _generator(op: Op, args: list[ast.expr]) -> ast.expr | None:
    device, seed = op.inputs
    if "Optional" in (device.type.kind, seed.type.kind):
        return None
    made = template("torch.Generator()" if device.equals(None) else "torch.Generator(_0)", *args)
    return made if seed.equals(None) else template("_0.manual_seed(_1)", made, args[1])


def spell(op: Op, args: list[ast.expr]) -> ast.expr | ast.stmt | None:
    first = op.inputs[0].type.kind if op.inputs else None
    if op.kind in _SIZES and len(args) <= len(_SIZES[op.kind]):
        sizes = template(_SIZES[op.kind][len(args) - 1], *args)
        needs_list = gives_sizes(op) and not op.is_only_read
        return template("list(_0)", sizes) if needs_list else sizes
    if first in ("Tensor", "DeviceObj") and op.kind in _ON_TENSORS_AND_DEVICES:
        return template(_ON_TENSORS_AND_DEVICES[op.kind], *args)
    if op.kind in _MODES:
        return template(_MODES[op.kind], *args)
    if op.kind in _CASTS:
        return _cast(op, args)
    if op.kind == "aten::Complex" and all(var.type.kind != "Tensor" for var in op.inputs):
        return call(template("complex"), args)
    if op.kind == "prim::NumToTensor":
        return _number_to_tensor(op, args)
    if op.kind in ("aten::tensor", "aten::as_tensor"):
        return _tensor(op, args)
    if op.kind == "aten::device":
        return call(template("torch.device"), args)
    if op.kind == "aten::Generator":
        return _generator(op, args)
    if op.kind == "prim::ConstantChunk":
        return template("_0.chunk(_1, _2)", *args)
    if op.kind == "aten::manual_seed":
        return statement("torch.manual_seed(_0)" if len(args) == 1 else "_0.manual_seed(_1)", *args)
    if op.kind == "aten::save":
        return statement("torch.save(_0, _1)", *args)
    if op.kind == "aten::set_grad_enabled":
        return statement("torch.set_grad_enabled(_0)", *args)
    return None
