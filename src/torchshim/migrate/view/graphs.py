"""Graph classes that also offer the API of torch's Python JIT, such as `node.kind()`.

Each is still the `Graph`, `Block`, `Node` or `Value` that it extends. Where our property and
torch's method share a name, the property returns a callable value, so that `node.kind` and
`node.kind()` both work.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch

from torchshim._common.argument_checks import wrong_type
from torchshim.jit.ir import Block, Graph, Node, Use, Value
from torchshim.jit.module import Module
from torchshim.jit.objects import Method
from torchshim.jit.optimizing import drop_tuned_copy
from torchshim.migrate.torch_internals import script_type
from torchshim.tensor import Tensor

T = TypeVar("T")

_ATTRIBUTE_KINDS = {bool: "i", int: "i", float: "f", complex: "c", str: "s", Tensor: "t"}


class _Text(str):
    def __call__(self) -> str:
        return str(self)


class _TypeText(str):
    def __call__(self) -> Any:
        return script_type(self)


class _Items(list[T]):
    def __call__(self) -> Iterator[T]:
        return iter(self)


class _Uses(list[Use]):
    def __call__(self) -> list[Use]:
        return list(self)


class _Origin:
    """The method that a graph was copied from. An edit of a constant is applied to both."""

    def __init__(self, module: Module, method: Method, copy: Graph) -> None:
        self.module, self.method = module, method
        self.positions = {node: position for position, node in enumerate(copy.all_nodes)}
        """The position of each node, before any edit of the copy."""


class _Part:
    _origin: _Origin | None

    def _like(self, cls: type[T], handle: Any) -> T:
        handle.__class__ = cls
        handle._origin = self._origin
        return handle  # type: ignore[no-any-return]

    def _all(self, cls: type[T], handles: Iterable[Any]) -> _Items[T]:
        return _Items(self._like(cls, handle) for handle in handles)


class _WithValues(_Part):
    @property
    def inputs(self) -> Any:
        return self._all(ValueView, super().inputs)  # type: ignore[misc]

    @property
    def outputs(self) -> Any:
        return self._all(ValueView, super().outputs)  # type: ignore[misc]


class _WithNodes(_WithValues):
    @property
    def nodes(self) -> Any:
        return self._all(NodeView, super().nodes)  # type: ignore[misc]

    def findAllNodes(self, kind: str, recurse: bool = True) -> list[NodeView]:
        nodes = self.all_nodes if recurse else self.nodes  # type: ignore[attr-defined]
        return [node for node in nodes if node.kind == kind]

    def findNode(self, kind: str, recurse: bool = True) -> NodeView | None:
        return next(iter(self.findAllNodes(kind, recurse)), None)


class ValueView(_Part, Value):
    @property
    def node(self) -> NodeView:
        return self._like(NodeView, super().node)

    @property
    def uses(self) -> _Uses:
        return _Uses(Use(self._like(NodeView, user), offset) for user, offset in super().uses)

    @property
    def type(self) -> str:
        return _TypeText(super().type)

    @type.setter
    def type(self, text: str) -> None:
        vars(Value)["type"].fset(self, text)

    def debugName(self) -> str:
        return self.debug_name

    def toIValue(self) -> Any:
        if self.node.kind != "prim::Constant":
            return None
        return torch.device(self.constant) if self.type == "Device" else _as_torch(self.constant)


def _as_torch(value: Any) -> Any:
    return value.torch() if isinstance(value, Tensor) else value


class NodeView(_WithValues, Node):
    def __call__(self) -> NodeView:
        return self

    def __repr__(self) -> str:
        return super().__repr__() if self.closed else f"{self}\n"

    def __str__(self) -> str:
        return Node.__str__(self)

    @property
    def kind(self) -> str:
        return _Text(super().kind)

    @property
    def blocks(self) -> Any:
        return self._all(BlockView, super().blocks)

    def input(self) -> Any:
        (only,) = self.inputs
        return only

    def output(self) -> Any:
        (only,) = self.outputs
        return only

    def inputsAt(self, index: int) -> Any:
        return self.inputs[index]

    def outputsAt(self, index: int) -> Any:
        return self.outputs[index]

    def inputsSize(self) -> int:
        return len(self.inputs)

    def outputsSize(self) -> int:
        return len(self.outputs)

    def sourceRange(self) -> str:
        return self.source

    def attributeNames(self) -> list[str]:
        return list(self.attributes)

    def hasAttribute(self, name: str) -> bool:
        return name in self.attributes

    def hasAttributes(self) -> bool:
        return bool(self.attributes)

    def kindOf(self, name: str) -> str:
        return _ATTRIBUTE_KINDS.get(type(self.attributes[name]), "ival")

    def __getitem__(self, name: str) -> Any:
        value = self.attributes[name]
        return int(value) if isinstance(value, bool) else _as_torch(value)

    i = f = c = s = t = ival = __getitem__

    def _set(self, name: str, value: object) -> NodeView:
        if self.kind != "prim::Constant" or name != "value":
            raise ValueError(
                f"cannot set {name!r} of {self.kind}: only a constant's value can be edited in "
                "place, so use torchshim.decompile and edit the Python"
            )
        output = self.output()
        value = bool(value) if output.type == "bool" and value in (0, 1) else value
        output.constant = value
        if self._origin is not None:
            self._origin.method.set_constant(self._origin.positions[self], value)
            drop_tuned_copy(self._origin.module)  # it still has the old constant
        return self

    i_ = f_ = s_ = _set

    def copyAttributes(self, source: Any) -> NodeView:
        """`source` may be a node of torch's own."""
        if not hasattr(source, "attributeNames"):
            raise wrong_type("source", "a node of a torch view or of torch", source)
        for name in source.attributeNames():
            self._set(name, getattr(source, source.kindOf(name))(name))
        return self


class BlockView(_WithNodes, Block):
    pass


class GraphView(_WithNodes, Graph):
    def __repr__(self) -> str:
        return super().__repr__() if self.closed else Graph.__str__(self)


def graph_view(module: Module, method: Method, *, inlined: bool) -> GraphView:
    """As in torch, editing the inlined graph does not change the method."""
    graph: Any = method.inlined_graph if inlined else method.graph
    graph._origin = None if inlined else _Origin(module, method, graph)
    graph.__class__ = GraphView
    return graph  # type: ignore[no-any-return]
