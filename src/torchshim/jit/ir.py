"""The graph IR: `torch::jit::Graph`, `Block`, `Node` and `Value`."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from torchshim._common.argument_checks import instance, utf8
from torchshim._native import _ffi
from torchshim._native.handle import Handle
from torchshim._native.library import check, constants, lib, take, take_typed
from torchshim.jit.declarations import Function, TypeInfo, function_from, type_from
from torchshim.jit.graph_drawing import graph_to_dot
from torchshim.jit.schema import Schema, SchemaArgument
from torchshim.jit.source import SourceLocation, source_from
from torchshim.tensor import Values, as_tensor

MAX_TEXT_NESTING = 500


def _parser_input(name: str, text: str) -> tuple[bytes, int]:
    """Refuses nesting that would overflow the stack of libtorch's parser."""
    depth = 0
    for token in re.finditer(
        r"^[ \t]+|(?:\[\s*\]\s*|\?\s*)+|[()\[\]]", instance(name, text, str), re.M
    ):
        depth = max(0, depth + (token[0] in ("(", "[")) - (token[0] in (")", "]")))
        if depth > MAX_TEXT_NESTING or len(token[0]) > 4 * MAX_TEXT_NESTING:
            raise ValueError(f"{name} is nested more than {MAX_TEXT_NESTING} deep")
    return utf8(name, text)


class Use(NamedTuple):
    """A node that reads a value, and the position among its inputs."""

    user: Node
    offset: int


class Value(Handle, struct="ts_value"):
    """An output of a node, or an input of a block. It keeps its graph alive."""

    _ptr: _ffi.ts_value

    @property
    def debug_name(self) -> str:
        """Its name in the graph's text. Another value with the same name is renamed."""
        return take_typed(lib.ts_value_debug_name(self._ptr))

    @debug_name.setter
    def debug_name(self, name: str) -> None:
        check(lib.ts_value_set_debug_name(self._ptr, *utf8("debug_name", name)))

    @property
    def type(self) -> str:
        """Its type as graphs print it, such as "Tensor", "int[]" or "(Tensor, float?)"."""
        return take_typed(lib.ts_value_type(self._ptr))

    @type.setter
    def type(self, text: str) -> None:
        check(lib.ts_value_set_type(self._ptr, *_parser_input("type", text)))

    @property
    def type_info(self) -> TypeInfo:
        """Its type as a `TypeInfo`."""
        return type_from(take(lib.ts_value_type_info(self._ptr)))

    @property
    def function(self) -> Function:
        """The function that this value stands for. Raises ValueError if it is not a function."""
        return function_from(take(lib.ts_value_function(self._ptr), as_tensor))

    @property
    def node(self) -> Node:
        """The node that produces it; `prim::Param` for an input."""
        return take_typed(lib.ts_value_node(self._ptr))

    @property
    def uses(self) -> list[Use]:
        return [Use(*use) for use in take(lib.ts_value_uses(self._ptr))]

    def replace_all_uses_with(self, value: Value) -> None:
        """Raises ValueError if `value` is from another graph."""
        check(lib.ts_value_replace_uses(self._ptr, instance("value", value, Value)._ptr))

    @property
    def constant(self) -> Any:
        """What its `prim::Constant` node holds; for a function or generator, that is a name.

        Raises ValueError if another kind of node produces it. A number, a string or a device can
        be set to another of its type.
        """
        return take(lib.ts_value_constant(self._ptr), as_tensor)

    @constant.setter
    def constant(self, constant: object) -> None:
        check(lib.ts_value_set_constant(self._ptr, Values(constant)))

    def _summary(self) -> str:
        return f"%{self.debug_name} : {self.type}"


class Node(Handle, struct="ts_node"):
    """One operation. Once it is destroyed, using it or its outputs raises ClosedError."""

    _ptr: _ffi.ts_node

    @property
    def kind(self) -> str:
        """A qualified name such as "aten::relu"."""
        return take_typed(lib.ts_node_kind(self._ptr))

    @property
    def inputs(self) -> list[Value]:
        return take_typed(lib.ts_node_list(self._ptr, constants.TS_INPUTS))

    @property
    def outputs(self) -> list[Value]:
        return take_typed(lib.ts_node_list(self._ptr, constants.TS_OUTPUTS))

    @property
    def blocks(self) -> list[Block]:
        return take_typed(lib.ts_node_list(self._ptr, constants.TS_BLOCKS))

    @property
    def attributes(self) -> dict[str, Any]:
        return take_typed(lib.ts_node_attributes(self._ptr), as_tensor)

    @property
    def source(self) -> str:
        """The file and line that it came from, or "" if that is unknown."""
        return str(self.location or "")

    @property
    def location(self) -> SourceLocation | None:
        """The place that it came from as a `SourceLocation`, or None if that is unknown."""
        return source_from(take(lib.ts_node_source(self._ptr)))

    @property
    def schema(self) -> Schema | None:
        """The signature of its operator, or None for a node such as `prim::If` that has none."""
        if (found := take(lib.ts_node_schema(self._ptr))) is None:
            return None
        name, overload, arguments, returns = found
        return Schema(name, overload, tuple(map(SchemaArgument._make, arguments)), returns)

    @property
    def defaults(self) -> dict[str, Any]:
        """The default values of its schema's arguments, by name."""
        return take_typed(lib.ts_node_defaults(self._ptr), as_tensor)

    @property
    def aliased_inputs(self) -> list[int]:
        """The positions of the inputs that, by its schema, an output may share memory with."""
        return take_typed(lib.ts_node_aliased_inputs(self._ptr))

    def add_input(self, value: Value) -> Value:
        """Appends an input and returns it. Raises ValueError if it is from another graph."""
        check(lib.ts_node_add_input(self._ptr, instance("value", value, Value)._ptr))
        return value

    def destroy(self) -> None:
        """Removes the node. Raises ValueError while an output is in use."""
        check(lib.ts_node_destroy(self._ptr))

    def __str__(self) -> str:
        text: str = take(lib.ts_node_text(self._ptr))
        return text.rstrip("\n")

    def _summary(self) -> str:
        return self.kind


class _Scope(Handle):
    """The base class of `Graph` and `Block`."""

    def _list(self, part: int) -> list[Any]:
        raise NotImplementedError

    @property
    def inputs(self) -> list[Value]:
        return self._list(constants.TS_INPUTS)

    @property
    def outputs(self) -> list[Value]:
        return self._list(constants.TS_OUTPUTS)

    @property
    def nodes(self) -> list[Node]:
        """In order, without those inside blocks."""
        return self._list(constants.TS_NODES)

    @property
    def all_nodes(self) -> list[Node]:
        """In order, with the nodes of each node's blocks right after it."""
        found, pending = [], self.nodes[::-1]
        while pending:
            found.append(node := pending.pop())
            for block in reversed(node.blocks):
                pending += reversed(block.nodes)
        return found

    def _summary(self) -> str:
        return f"{len(self.inputs)} inputs, {len(self.nodes)} nodes, {len(self.outputs)} outputs"


class Block(_Scope, struct="ts_block"):
    """A branch or loop body."""

    _ptr: _ffi.ts_block

    def _list(self, part: int) -> list[Any]:
        return take_typed(lib.ts_block_list(self._ptr, part))


class Graph(_Scope, struct="ts_graph"):
    """A TorchScript program. While a thread traces into it, others get a TraceError."""

    _ptr: _ffi.ts_graph

    def __init__(self) -> None:
        self._own(lib.ts_graph_new())

    @classmethod
    def parse(cls, text: str) -> Graph:
        """Reads what `str(graph)` prints, unless that holds classes or tensor constants.

        Raises TorchError for bad text.
        """
        # libtorch prints " = " before a node without outputs, and then cannot read it.
        text = re.sub(r"(?m)^( *) = ", r"\1", instance("the text", text, str))
        return cls._adopt(lib.ts_graph_parse(*_parser_input("the text", text)))

    def _list(self, part: int) -> list[Any]:
        return take_typed(lib.ts_graph_list(self._ptr, part))

    def add_input(self, name: str | None = None) -> Value:
        """Appends an input, which is a Tensor until its `type` is set."""
        reply = lib.ts_graph_add_input(self._ptr, *utf8("name", "" if name is None else name))
        return take_typed(reply)

    def register_output(self, value: Value) -> int:
        """Appends an output and returns its position."""
        return check(lib.ts_graph_register_output(self._ptr, instance("value", value, Value)._ptr))

    def insert_constant(self, constant: object) -> Value:
        """Appends a node that holds a copy of `constant`."""
        return take_typed(lib.ts_graph_insert_constant(self._ptr, Values(constant)))

    def copy(self) -> Graph:
        """A new graph over the same tensor constants, without nodes that were never inserted."""
        return take_typed(lib.ts_graph_copy(self._ptr))

    def lint(self) -> None:
        """Raises TorchError for a malformed node, and ValueError for a use before definition."""
        check(lib.ts_graph_lint(self._ptr))

    def to_dot(self) -> str:
        """Graphviz source for the data flow."""
        return graph_to_dot(self)

    def __str__(self) -> str:
        return take_typed(lib.ts_graph_text(self._ptr))
