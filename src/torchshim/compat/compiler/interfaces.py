"""Lets compiled code pick a layer of a container by a variable, which needs an interface."""

from __future__ import annotations

import ast
import importlib
from typing import Any

from torchshim.compat.compiler import runtime
from torchshim.compat.compiler.scope import Scope, expression
from torchshim.migrate.decompile.in_memory import executed

_HEADING = """from typing import *
import torch
from torch import Tensor
NoneType, Device = None, torch.device
class Layer(torch.nn.Module):
"""


def _declarations(layer: Any) -> set[str]:
    found = set()
    for name in layer._c._method_names():
        schema = layer._c._get_method(name).schema
        parameters = "".join(f", {a.name}: {a.type.annotation_str}" for a in schema.arguments[1:])
        text = f"def {name}(self{parameters}) -> {schema.returns[0].type.annotation_str}:"
        if name.isidentifier() and "__" not in text:
            found.add(f"    {text}\n        pass\n")
    return found


def has_interface(node: ast.expr) -> bool:
    """Whether `with_interface` made the node. Such a layer can be called only through `forward`."""
    match node:
        case ast.Call(ast.Attribute(_, "annotate"), [ast.Attribute(ast.Name("_runtime_")), _]):
            return True
    return False


def with_interface(item: ast.Subscript, scope: Scope) -> ast.expr:
    """Annotates `layers[i]` with an interface of the methods that all the layers share."""
    layers = getattr(scope.layer_at(item.value), "_modules", None)
    index = item.slice.operand if isinstance(item.slice, ast.UnaryOp) else item.slice
    if not layers or isinstance(index, (ast.Constant, ast.Slice)):
        return item
    if not (shared := set.intersection(*map(_declarations, layers.values()))):
        return item
    module = executed(_HEADING + "".join(sorted(shared)))
    if not hasattr(runtime, module.__name__):
        compiler = importlib.import_module("torch.jit._script")
        setattr(runtime, module.__name__, compiler.interface(module.Layer))
    return expression(f"_torch_.jit.annotate(_runtime_.{module.__name__}, _0)", item, item)
