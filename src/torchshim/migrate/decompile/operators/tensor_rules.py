"""Spellings that a probe cannot confirm, since Python takes another way to the same result."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable

import torch

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.ir import TENSOR, Op, Var

Nodes = dict[str, ast.expr]

# TorchScript has no `.bool()` or `.bfloat16()`.
_CASTS = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "half",
    torch.int64: "long",
    torch.int32: "int",
}
_FIXED = {
    "aten::einsum.": "torch.einsum(_0, *_1)",
    "aten::meshgrid.": "torch.meshgrid(*_0, indexing='ij')",
    "aten::meshgrid.indexing": "torch.meshgrid(*_0, indexing=_1)",
    "aten::broadcast_tensors.": "torch.broadcast_tensors(*_0)",
    "aten::block_diag.": "torch.block_diag(*_0)",
    "aten::cartesian_prod.": "torch.cartesian_prod(*_0)",
    "aten::tensordot.": "torch.tensordot(_0, _1, dims=(_2, _3))",
    "aten::affine_grid_generator.": "F.affine_grid(_0, _1, align_corners=_2)",
    "aten::nonzero_numpy.": "_0.nonzero(as_tuple=True)",
    "aten::numpy_T.a": "_0.T",
    "aten::matrix_H.a": "_0.H",
    "aten::mT.a": "_0.mT",
    "aten::mH.a": "_0.mH",
    "aten::dequantize.tensor": "_0.dequantize()",
    "aten::is_contiguous.": "_0.is_contiguous()",
    "aten::is_contiguous.memory_format": "_0.is_contiguous(memory_format=_1)",
    "aten::_sparse_mm.": "torch.sparse.mm(_0, _1)",
    "aten::lift_fresh.": "_0",
    "aten::alias.": "_0[...]",
    **{f"aten::atleast_{n}d.": f"torch.atleast_{n}d(_0)" for n in (1, 2, 3)},
    **{f"aten::{name}.": f"_0.{name}()" for name in ("conj", "retain_grad")},
    **{
        f"aten::is_{name}.": f"_0.is_{name}()"
        for name in ("floating_point", "complex", "conj", "neg", "signed", "inference")
    },
}
_UPSAMPLING = re.compile(
    r"aten::_?upsample_(nearest_exact|nearest|linear|bilinear|bicubic|trilinear)[123]d(_aa)?"
)
_PADDING = re.compile(r"aten::(reflection|replication)_pad[123]d")


def _given(op: Op, nodes: Nodes, **defaults: object) -> Nodes:
    """The named arguments that the operator has, and that differ from the given defaults."""
    found = op.arguments
    return {
        name: nodes[name]
        for name, default in defaults.items()
        if name in found and not found[name].equals(default)
    }


def _one_for_all(var: Var, node: ast.expr) -> ast.expr:
    is_uniform = isinstance(var.constant, list) and len(set(var.constant)) == 1
    return syntax.literal(var.constant[0]) if is_uniform else node


def _method(nodes: Nodes, name: str, args: list[ast.expr], keywords: Nodes) -> ast.expr:
    return syntax.call(syntax.attribute(nodes["self"], name), args, keywords)


def _is_number(var: Var | None) -> bool:
    return var is not None and any(part.kind == "Int" for part in var.type.parts())


def _to(op: Op, nodes: Nodes) -> ast.expr | None:
    dtype = op.arguments.get("dtype")
    pins = _given(op, nodes, pin_memory=None) and _given(op, nodes, pin_memory=False)
    if pins or _given(op, nodes, layout=None) or _is_number(dtype):
        return None
    targets = _given(op, nodes, other=None, device=None, dtype=None)
    options = _given(op, nodes, non_blocking=False, copy=False, memory_format=None)
    if dtype and list(targets) == ["dtype"] and not options and dtype.constant in _CASTS:
        return _method(nodes, _CASTS[dtype.constant], [], {})
    return _method(nodes, "to", list(targets.values()), options)


def _contiguous(op: Op, nodes: Nodes) -> ast.expr | None:
    if _is_number(op.arguments["memory_format"]):
        return None
    options = _given(op, nodes, memory_format=torch.contiguous_format)
    return _method(nodes, "contiguous", [], options)


def _requires_grad(op: Op, nodes: Nodes) -> ast.expr:
    flag = _given(op, nodes, requires_grad=True)
    return _method(nodes, "requires_grad_", list(flag.values()), {})


def _split(op: Op, nodes: Nodes) -> ast.expr:
    _, sizes, _ = nodes.values()
    return _method(nodes, "split", [sizes], _given(op, nodes, dim=0))


def _index_put(op: Op, nodes: Nodes) -> ast.expr | None:
    if op.arguments["indices"].type.items != (TENSOR,):
        return None
    name, options = op.kind.removeprefix("aten::"), _given(op, nodes, accumulate=False)
    return _method(nodes, name, [nodes["indices"], nodes["values"]], options)


def _norm(op: Op, nodes: Nodes) -> ast.expr | None:
    found = op.arguments
    if found["p"].type.kind not in ("Int", "Float", "Number") or _is_number(found.get("dtype")):
        return None
    options = _given(op, nodes, dim=None, keepdim=False, dtype=None)
    if "dim" in options and isinstance(dims := found["dim"].constant, list) and len(dims) == 1:
        options["dim"] = syntax.literal(dims[0])
    return _method(nodes, "norm", [nodes["p"]], options)


def _convolution(op: Op, nodes: Nodes) -> ast.expr | None:
    """A trace records the call that `F.conv2d` and its like make inside."""
    found = op.arguments
    transposed = found["transposed"].constant if "transposed" in found else False
    defaults = {"stride": 1, "padding": 0, "output_padding": 0, "dilation": 1}
    lists = {
        name: found[name].constant
        for name in defaults
        if name in found and found[name].type.kind == "List"
    }
    if not isinstance(transposed, bool) or not all(isinstance(v, list) for v in lists.values()):
        return None
    dimensions = max(map(len, lists.values()))
    if dimensions not in (1, 2, 3) or (any(lists.get("output_padding", ())) and not transposed):
        return None
    options = {
        name: _one_for_all(found[name], nodes[name])
        for name, default in defaults.items()
        if name in found and set(lists.get(name, ())) != {default}
    }
    function = syntax.template(f"F.conv{'_transpose' * transposed}{dimensions}d")
    tensors = [nodes["input"], nodes["weight"], *_given(op, nodes, bias=None).values()]
    return syntax.call(function, tensors, options | _given(op, nodes, groups=1))


def _constant_pad(op: Op, nodes: Nodes) -> ast.expr | None:
    value = op.arguments["value"]
    # F.pad turns the value into a float.
    is_exact = isinstance(value.constant, int) and abs(value.constant) < 2**53
    if not (is_exact or value.type.kind == "Float"):
        return None
    options = _given(op, nodes, value=0)
    return syntax.call(syntax.template("F.pad"), [nodes["self"], nodes["pad"]], options)


def _pad_sequence(op: Op, nodes: Nodes) -> ast.expr:
    options = _given(op, nodes, batch_first=False, padding_value=0.0, padding_side="right")
    function = syntax.template("nn.utils.rnn.pad_sequence")
    return syntax.call(function, [nodes["sequences"]], options)


def _differentiate(op: Op, nodes: Nodes) -> ast.expr:
    options = _given(op, nodes, gradient=None, grad_tensors=None, grad_outputs=None)
    options |= _given(op, nodes, retain_graph=None, create_graph=False, allow_unused=False)
    if "self" in nodes:
        return _method(nodes, "backward", [], options)
    function = syntax.template(f"torch.autograd.{op.kind.removeprefix('aten::')}")
    tensors = [nodes[name] for name in ("tensors", "outputs", "inputs") if name in nodes]
    return syntax.call(function, tensors, options)


def _interpolate(op: Op, nodes: Nodes, mode: str, antialias: bool) -> ast.expr | None:
    found = op.arguments
    # These scales change the sampling for a given size, which F.interpolate cannot express.
    if _given(op, nodes, scales=None, scales_d=None, scales_h=None, scales_w=None):
        return None
    names = {"output_size": "size", "scale_factors": "scale_factor"}
    sizes = _given(op, nodes, output_size=None, scale_factors=None)
    options = {names[name]: _one_for_all(found[name], node) for name, node in sizes.items()}
    options["mode"] = ast.Constant(mode.replace("_", "-"))
    options |= _given(op, nodes, align_corners=False)
    if antialias:
        options["antialias"] = ast.Constant(True)
    return syntax.call(syntax.template("F.interpolate"), [next(iter(nodes.values()))], options)


_RULES: dict[str, Callable[[Op, Nodes], ast.expr | None]] = {
    "aten::to": _to,
    "aten::contiguous": _contiguous,
    "aten::requires_grad_": _requires_grad,
    "aten::index_put": _index_put,
    "aten::index_put_": _index_put,
    "aten::norm": _norm,
    "aten::_convolution": _convolution,
    "aten::_convolution_mode": _convolution,
    "aten::constant_pad_nd": _constant_pad,
    "aten::pad_sequence": _pad_sequence,
    "aten::grad": _differentiate,
    "aten::backward": _differentiate,
}


def spell_by_rule(op: Op, args: list[ast.expr]) -> ast.expr | None:
    assert op.operator is not None
    if text := _FIXED.get(f"{op.kind}.{op.operator.schema.overload}"):
        return syntax.template(text, *args)
    if "out" in op.arguments:
        return None
    if op.kind == "aten::einsum":
        return syntax.call(syntax.template("torch.einsum"), args)
    nodes = dict(zip(op.arguments, args, strict=False))
    if op.kind == "aten::split" and op.inputs[0].type == TENSOR:
        return _split(op, nodes)
    if match := _UPSAMPLING.fullmatch(op.kind):
        return _interpolate(op, nodes, match[1], antialias=bool(match[2]))
    if match := _PADDING.fullmatch(op.kind):
        mode = {"reflection": "reflect", "replication": "replicate"}[match[1]]
        return syntax.template("F.pad(_0, _1, mode=_2)", *args, ast.Constant(mode))
    return _RULES[op.kind](op, nodes) if op.kind in _RULES else None
