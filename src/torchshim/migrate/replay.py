"""Walks a method's graph in Python while `torch.export` watches.

libtorch's interpreter would do for fixed shapes, but it reads every size as a plain integer, which
fixes a dynamic dimension. Here sizes stay symbolic, and a failure knows its source line.
"""

from __future__ import annotations

import collections
import types
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, is_concrete_int

from torchshim._text import one_line
from torchshim._trees import leaves, map_leaves
from torchshim.errors import TorchError
from torchshim.jit.ir import Block, Graph, Node, Value
from torchshim.jit.objects import Method, Object
from torchshim.migrate import replay_ops
from torchshim.migrate.replay_ops import Size, is_integer, materialized
from torchshim.tensor import Tensor

_PYTHON_TYPES: dict[str, Any] = {
    "Tensor": (torch.Tensor, Size),
    "int": (int, torch.SymInt),
    "float": (float, torch.SymFloat),
    "bool": bool,
    "str": str,
    "NoneType": type(None),
    "List": list,
    "list": list,
    "Tuple": tuple,
    "tuple": tuple,
    "Dict": dict,
}


# Not an attribute of the view, which torch.export would take for a change of state.
lines_that_fixed_a_size: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class NotExportable(TorchError, ValueError):
    pass


def _refusal(node: Node, reason: str) -> NotExportable:
    return NotExportable(one_line(f"cannot export {node.source or node.kind}: {reason}"))


def _is_instance(value: Any, annotation: str) -> bool:
    outer, _, inner = annotation.removesuffix("]").partition("[")
    if outer == "Optional":
        return value is None or _is_instance(value, inner)
    if outer == "List" and isinstance(value, list):
        return all(_is_instance(item, inner) for item in value)
    return isinstance(value, _PYTHON_TYPES[outer]) and (outer, type(value)) != ("int", bool)


def _constant(value: Value) -> Any:
    if value.type == "Generator":
        raise _refusal(value.node, "it holds a torch.Generator: trace it without `generator=`")
    constant = map_leaves(lambda x: x.torch() if isinstance(x, Tensor) else x, value.constant)
    if value.type == "Device":
        return torch.device(constant)
    if isinstance(constant, torch.Tensor):
        native = Tensor(constant)
        if (native.shape, native.dtype, native.device) == ((), "int64", "cpu"):
            return Size(int(native.numpy()), constant)
    return constant


def _on_sizes(kind: str, inputs: list[Any]) -> Any:
    rule = replay_ops.ON_SIZES.get(kind.removesuffix("_"))
    numbers = [item.number if isinstance(item, Size) else item for item in inputs]
    if rule is None or not isinstance(inputs[0], Size):
        return NotImplemented
    if not all(is_integer(number) or isinstance(number, str) for number in numbers):
        return NotImplemented
    if (number := rule(*numbers)) is NotImplemented:
        return NotImplemented
    result: Size = inputs[0] if kind.endswith("_") else Size(0)
    result.number, result.original = number, None
    return result


def _call_operator(node: Node, inputs: list[Any]) -> Any:
    kind = node.kind
    if kind in replay_ops.ON_ANYTHING:
        return replay_ops.ON_ANYTHING[kind](*inputs)
    if inputs and (size := _on_sizes(kind, inputs)) is not NotImplemented:
        return size
    on_tensor = any(isinstance(item, (torch.Tensor, Size)) for item in inputs[:2])
    if kind in replay_ops.ON_PLAIN_VALUES and (
        not on_tensor or isinstance(inputs[0], (list, dict))
    ):
        return replay_ops.ON_PLAIN_VALUES[kind](*inputs)
    inputs = [materialized(item) for item in inputs]
    if on_tensor and kind in replay_ops.ON_TENSORS:
        return replay_ops.ON_TENSORS[kind](*inputs)
    schema = node.schema
    if schema is None:
        raise _refusal(node, f"torch.export has no form of {kind}")
    keyword_only = [argument.name for argument in schema.arguments if argument.keyword_only]
    namespace, name = kind.split("::")
    function = getattr(getattr(getattr(torch.ops, namespace), name), schema.overload or "default")
    positional = len(inputs) - len(keyword_only)
    return function(
        *inputs[:positional], **dict(zip(keyword_only, inputs[positional:], strict=True))
    )


class _Replay:
    def __init__(self, inputs: Sequence[Any]) -> None:
        self.values: dict[int, Any] = {}
        # New values of attributes. They are written back last, as the old ones may still be read.
        self.assigned: dict[tuple[Any, str], tuple[Node, Any]] = {}
        self.containers: dict[tuple[Any, str], tuple[Node, Any, Any]] = {}
        self.grad_modes: list[bool] = []
        self.recent: collections.deque[Node] = collections.deque(maxlen=16)
        tensors = (leaf for _, leaf in leaves(inputs) if isinstance(leaf, torch.Tensor))
        self.free_sizes = [n for tensor in tensors for n in tensor.shape if not is_concrete_int(n)]
        self.fixed_by: Node | None = None

    def run(self, block: Graph | Block, inputs: Sequence[Any]) -> list[Any]:
        self.bind(block.inputs, inputs)
        for node in block.nodes:
            outputs = node.outputs
            try:
                result = self.evaluate(node, [self.values[value.address] for value in node.inputs])
                unpacks = node.kind in (
                    "prim::If",
                    "prim::Loop",
                    "prim::TupleUnpack",
                    "prim::ListUnpack",
                )
                if outputs:
                    self.bind(outputs, result if unpacks or len(outputs) > 1 else [result])
            except NotExportable:
                raise
            except GuardOnDataDependentSymNode as error:
                reason = "it depends on a tensor's values, and torch.export records a single path"
                raise _refusal(
                    node, f"{reason}: rewrite it with torch.where or torch.cond"
                ) from error
            except Exception as error:
                raise _refusal(node, f"{node.kind} failed: {str(error).strip()[:300]}") from error
            self.note_fixed_sizes(node)
            self.recent.append(node)
        return [self.values[value.address] for value in block.outputs]

    def bind(self, values: list[Value], results: Sequence[Any]) -> None:
        self.values.update(zip((value.address for value in values), results, strict=True))

    def note_fixed_sizes(self, node: Node) -> None:
        if self.fixed_by is None and any(map(is_concrete_int, self.free_sizes)):
            self.fixed_by = node

    def evaluate(self, node: Node, inputs: list[Any]) -> Any:
        match node.kind:
            case "prim::Constant":
                return _constant(node.outputs[0])
            case "prim::If":
                branch = node.blocks[0 if inputs[0] else 1]
                self.note_fixed_sizes(node)
                return self.run(branch, [])
            case "prim::Loop":
                return self.loop(node, *inputs)
            case "prim::TupleUnpack" | "prim::ListUnpack":
                return inputs[0]
            case "prim::TupleSlice":
                return inputs[0][node.attributes["beg"] : node.attributes["end"]]
            case "prim::ConstantChunk":
                return inputs[0].chunk(node.attributes["chunks"], node.attributes["dim"])
            case "prim::isinstance":
                return any(_is_instance(inputs[0], kind) for kind in node.attributes["types"])
            case "prim::CreateObject":
                return types.SimpleNamespace()
            case "prim::GetAttr":
                return self.read(node, inputs[0], node.attributes["name"])
            case "prim::SetAttr" if isinstance(inputs[0], types.SimpleNamespace):
                return setattr(inputs[0], node.attributes["name"], inputs[1])
            case "prim::SetAttr":
                # It has no line of its own, but follows the code that computes its value.
                located = next((near for near in reversed(self.recent) if near.source), node)
                self.assigned[inputs[0], node.attributes["name"]] = located, inputs[1]
                return None
            case "prim::CallMethod":
                method = inputs[0]._torchshim_module.method(node.attributes["name"])
                return self.run(method.inlined_graph, inputs)[0]
            case "prim::fork":
                return self.run(node.attributes["Subgraph"], inputs)[0]
            case "prim::Enter" if node.inputs[0].type.endswith(".no_grad"):
                self.grad_modes.append(torch.is_grad_enabled())
                return torch.set_grad_enabled(False)
            case "prim::Exit":
                return torch.set_grad_enabled(self.grad_modes.pop())
            case "prim::RaiseException":
                raise _refusal(node, f"the model raises for this input: {inputs[0]}")
        return _call_operator(node, inputs)

    def loop(self, node: Node, trips: Any, going: Any, *initial: Any) -> list[Any]:
        carried = list(initial)
        steps = range(int(trips))
        self.note_fixed_sizes(node)
        for step in steps:
            if not going:
                break
            going, *carried = self.run(node.blocks[0], [step, *carried])
        return carried

    def read(self, node: Node, owner: Any, name: str) -> Any:
        if isinstance(owner, types.SimpleNamespace):
            return getattr(owner, name)
        key = owner, name
        if key in self.assigned or key in self.containers:
            return (self.assigned.get(key) or self.containers[key])[1]
        value = _attribute(owner, name)
        if isinstance(value, (list, dict)):
            self.containers[key] = node, value, map_leaves(lambda leaf: leaf, value)
        return value

    def write_back(self) -> None:
        advice = "but an exported program can update only buffers, and only at the same shape"
        for (_, name), (node, now, before) in self.containers.items():
            if not _same(now, before):
                raise _refusal(node, f"the model changes {name!r}, {advice}")
        for (owner, name), (node, value) in self.assigned.items():
            new, old = materialized(value), _attribute(owner, name)
            if _same(new, old):
                continue
            is_buffer = name in getattr(owner, "_buffers", ()) and isinstance(new, torch.Tensor)
            if not is_buffer or old is None or (old.shape, old.dtype) != (new.shape, new.dtype):
                hint = "if only the first call does that, make one before exporting"
                raise _refusal(node, f"the model sets {name!r}, {advice}; {hint}")
            old.copy_(new.detach())


def _attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, Object):
        return owner.read(name, as_torch=True)
    if name in owner._modules:
        return owner._modules[name]
    return owner._torchshim_module.read(name, as_torch=True)


def _same(first: Any, second: Any) -> bool:
    ours, theirs = dict(leaves(first)), dict(leaves(second))
    return ours.keys() == theirs.keys() and all(
        leaf is theirs[path]
        or (not isinstance(leaf, (torch.Tensor, Size)) and leaf == theirs[path])
        for path, leaf in ours.items()
    )


def replay(view: Any, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs a method of a TorchView through torch's Python operators.

    If a line fixed a dynamic dimension, `lines_that_fixed_a_size` then names it.
    """
    arguments = method.python_signature(as_torch=True).bind(*args, **kwargs)
    arguments.apply_defaults()
    inputs = list(arguments.arguments.values())
    walk = _Replay(inputs)
    try:
        (result,) = walk.run(method.inlined_graph, [view, *inputs])
        walk.write_back()
    finally:
        if walk.fixed_by is not None:
            lines_that_fixed_a_size[view] = walk.fixed_by.source
    return materialized(result)
