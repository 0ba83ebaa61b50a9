"""Finds the calls that still load, but whose arguments only torch 1.x may accept."""

from __future__ import annotations

from collections.abc import Iterator

from torchshim.jit.ir import Block, Graph, Node, Value
from torchshim.jit.module import Module
from torchshim.jit.objects import Object
from torchshim.tensor import Tensor

_MASKED = ("masked_fill", "masked_fill_", "masked_scatter", "masked_scatter_", "masked_select")
STRICTER_OPERATORS = {
    "stft": "stft without return_complex",
    "istft": "istft (if its input is real)",
    **{name: f"{name} with a uint8 mask" for name in _MASKED},
}

_UINT8 = 0  # as an archive writes it
_MAKE_COMPLEX = {"complex", "polar", "view_as_complex", "fft_fft", "fft_rfft"}
# The result has the dtype of the first argument.
_KEEP_DTYPE = {
    *("bitwise_not", "chunk", "clone", "contiguous", "detach", "expand", "expand_as", "flatten"),
    *("flip", "narrow", "permute", "repeat", "reshape", "select", "slice", "squeeze", "t"),
    *("transpose", "tril", "tril_", "triu", "triu_", "unsqueeze", "unsqueeze_", "view"),
    *("conj", "index", "index_select", "masked_fill", "pad", "roll", "view_as"),
}
_ARITHMETIC = {"add", "div", "mul", "sub"}
_MAX_STEPS = 50


def _nodes(scope: Graph | Block) -> Iterator[Node]:
    for node in scope.all_nodes:
        yield node
        if node.kind == "prim::fork":
            yield from _nodes(node.attributes["Subgraph"])


def _argument(node: Node, name: str) -> Value | None:
    names = [argument.name for argument in node.schema.arguments] if node.schema else []
    return node.inputs[names.index(name)] if name in names else None


def _known(value: Value | None, owner: Module) -> object:
    """What a constant or an attribute holds, and otherwise None."""
    if value is None:
        return None
    if value.node.kind == "prim::Constant":
        return value.constant
    if value.node.kind == "prim::GetAttr" and (
        value.type_info.kind == "Tensor" or value.type.startswith("__torch__.")
    ):
        holder = value.node.inputs[0]
        found = owner if holder.type == owner.type.name else _known(holder, owner)
        return found[value.node.attributes["name"]] if isinstance(found, Object) else None
    return None


def _dtype(value: Value, owner: Module, steps: int = _MAX_STEPS) -> str | None:
    """Gives "complex" or "uint8" where the code shows that, and otherwise None."""
    node = value.node
    name = node.kind.removeprefix("aten::")
    if isinstance(tensor := _known(value, owner), Tensor):
        return "complex" if "complex" in tensor.dtype else tensor.dtype
    if name in _MAKE_COMPLEX or _known(_argument(node, "return_complex"), owner) is True:
        return "complex"
    if name == "_cast_Byte" or _known(_argument(node, "dtype"), owner) == _UINT8:
        return "uint8"
    if steps and name in _KEEP_DTYPE and _argument(node, "dtype") is None:
        return _dtype(node.inputs[0], owner, steps - 1)
    if steps and name in _ARITHMETIC:
        operands = (_dtype(each, owner, steps // 2) for each in node.inputs[:2])
        return "complex" if "complex" in operands else None
    return None


def _is_old(node: Node, owner: Module) -> bool:
    if node.kind == "aten::stft":
        flag = _argument(node, "return_complex")
        is_given = flag is not None and flag.type == "bool"
        return not is_given and _dtype(node.inputs[0], owner) != "complex"
    if node.kind == "aten::istft":
        return _dtype(node.inputs[0], owner) != "complex"
    return _dtype(node.inputs[1], owner) == "uint8"


def _all_nodes(owner: Module, *, with_forward: bool = True) -> Iterator[tuple[Node, Module]]:
    """A submodule's `forward` is read inside its caller, where more is known of its arguments."""
    is_inlined = "forward" in owner.methods
    for method in owner.methods:
        if with_forward or method != "forward":
            for node in _nodes(owner.method(method).inlined_graph):
                is_inlined &= node.kind != "prim::CallMethod"
                yield node, owner
    for _, child in owner.named_children():
        yield from _all_nodes(child, with_forward=with_forward and not is_inlined)


def old_arguments(module: Module) -> set[str]:
    """The operators among `STRICTER_OPERATORS` that have such a call."""
    calls = ((node.kind.removeprefix("aten::"), node, owner) for node, owner in _all_nodes(module))
    return {
        name for name, node, owner in calls if name in STRICTER_OPERATORS and _is_old(node, owner)
    }
