"""Reduces a scripted layer's code to a digest, its constants and the attributes that it reads.

This reads libtorch's own graphs, so that no change to the decompiler's passes outdates the table
in `known_layers.json`. Names of variables and functions, source lines and casts are left out.
"""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass, field
from typing import Any

from torchshim.jit.declarations import Function
from torchshim.jit.ir import Block, Graph, Node, Value
from torchshim.jit.objects import ClassType
from torchshim.migrate.decompile.ir_reader import plain_name
from torchshim.migrate.decompile.stock.terms import is_literal, require

Path = tuple[str, ...]
"""The names that lead from the layer to one of its attributes."""

FORWARD = re.compile(r"forward(__)?\d*")
"""A trace numbers the calls of a module, and a script the overloads of its method."""

_CASTS = ("prim::unchecked_cast", "prim::unchecked_unwrap_optional")
_SEQUENCES = ("prim::ListConstruct", "prim::TupleConstruct")


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]


@dataclass
class Fingerprint:
    """The code that a layer's `forward` may run, apart from the `forward` of its children.

    The layer's settings were compiled into its methods as constants. So the methods' constants are
    listed in `constants`, and left out of the digest `structure`. The digest does cover the
    constants of the functions that they call.
    """

    structure: str = ""
    constants: list[Any] = field(default_factory=list)
    attributes: set[Path] = field(default_factory=set)
    methods: dict[tuple[Path, str], ClassType] = field(default_factory=dict)


@dataclass(frozen=True)
class _Constant:
    value: Any


@dataclass(frozen=True)
class _Attribute:
    """`stores` counts the assignments before the read, which fixes its place among them."""

    path: Path
    stores: int = 0


class _Listing:
    """One function as a list of operators, whose results are numbered in order."""

    def __init__(self, reader: Fingerprints, found: Fingerprint, owner: Path | None) -> None:
        self.reader, self.found, self.owner = reader, found, owner
        self.lines: list[Any] = []
        self.values: dict[int, Any] = {}
        self.count = self.stores = 0
        self.stack: tuple[Any, ...] = ()

    def declare(self, values: list[Value]) -> None:
        for value in values:
            self.values[value.address] = self.count
            self.count += 1

    def operand(self, value: Any) -> Any:
        if isinstance(value, _Constant):
            require(is_literal(value.value))
            self.found.constants.append(value.value)
            return "constant"
        if isinstance(value, _Attribute):
            self.found.attributes.add(value.path)
            return value.path, value.stores
        return value

    def block(self, block: Graph | Block, skipped: int = 0) -> None:
        inputs, self.stack = block.inputs[skipped:], ()
        self.lines.append(("block", len(inputs)))
        self.declare(inputs)
        if isinstance(block, Graph) and self.owner is not None:
            self.values[inputs[0].address] = _Attribute(self.owner)
        for node in block.nodes:
            self.node(node)
        results = [self.operand(self.values[value.address]) for value in block.outputs]
        self.lines.append(("return", results))
        self.stack = ()

    def node(self, node: Node) -> None:
        kind, outputs = node.kind, node.outputs
        inputs = [self.values[value.address] for value in node.inputs]
        if kind == "prim::Constant":
            is_function = outputs[0].type_info.kind == "Function"
            self.values[outputs[0].address] = (
                self.reader.function(outputs[0].function)
                if is_function
                else _Constant(outputs[0].constant)
            )
        elif kind == "prim::Uninitialized":
            self.values[outputs[0].address] = "undefined"
        elif kind in _CASTS:
            self.values[outputs[0].address] = inputs[0]
        elif kind == "prim::GetAttr" and isinstance(inputs[0], _Attribute):
            path = (*inputs[0].path, node.attributes["name"])
            self.values[outputs[0].address] = _Attribute(path, self.stores)
        else:
            self.operator(node, kind, inputs, outputs)

    def operator(self, node: Node, kind: str, inputs: list[Any], outputs: list[Value]) -> None:
        # A warning's only attribute is a serial number.
        details = {} if kind == "aten::warn" else node.attributes
        stack, self.stack = self.stack, ()
        if kind in _SEQUENCES and all(isinstance(each, _Constant) for each in inputs):
            inputs = [_Constant([each.value for each in inputs])]
        elif kind == "prim::CreateObject":
            details = {"class": self.reader.script_class(outputs[0].type_info.class_type)}
        elif kind == "prim::SetAttr":
            self.stores += 1
        elif kind == "prim::CallMethod" and isinstance(inputs[0], _Attribute):
            path, name = inputs[0].path, details["name"]
            require(cls := node.inputs[0].type_info.class_type)
            self.found.methods[path, name] = cls
            if path and path[-1].isdigit() and name == "forward" and len(inputs) > 1:
                self.stacked_call(node, inputs, stack)
                return
        require(is_literal(list(details.values())))
        operands = [self.operand(each) for each in inputs]
        self.lines.append((kind, plain_name(ascii(details)), operands, len(outputs)))
        for block in node.blocks:
            self.block(block)
        self.declare(outputs)

    def stacked_call(self, node: Node, inputs: list[Any], stack: tuple[Any, ...]) -> None:
        """A loop over a list of layers is unrolled. This lists it once, with its length."""
        (receiver, first, *others), (result,) = inputs, node.outputs
        *home, index = receiver.path
        if stack == (home, index, first, ascii(others)) and len(node.inputs[1].uses) == 1:
            self.found.constants[-1] += 1
            self.values[result.address] = first
        else:
            self.lines.append(("stack", [self.operand(each) for each in (*inputs, _Constant(1))]))
            self.declare([result])
        self.stack = home, str(int(index) + 1), self.values[result.address], ascii(others)


class Fingerprints:
    """Reads each class and each function once."""

    def __init__(self) -> None:
        self._layers: dict[ClassType, Fingerprint] = {}
        self._script_classes: dict[ClassType, str] = {}
        self._functions: dict[tuple[str, str], str] = {}

    def _listed(self, function: Function, found: Fingerprint, owner: Path | None) -> list[Any]:
        require(function.graph is not None)
        listing = _Listing(self, found, owner)
        listing.block(function.graph)
        return listing.lines

    def function(self, function: Function) -> str:
        key = function.name, str(function.graph)
        if key not in self._functions:
            found = Fingerprint()
            self._functions[key] = digest((self._listed(function, found, None), found.constants))
        return self._functions[key]

    def named_function(self, name: str, function: Function, *, is_saved_alone: bool = False) -> str:
        """A digest that also covers the function's name and parameter names.

        A function that was saved by itself has an extra `self`, which is skipped.
        """
        found = Fingerprint()
        listing = _Listing(self, found, None)
        listing.block(function.graph, skipped=is_saved_alone)
        parameters = function.parameters[is_saved_alone:]
        return digest((plain_name(name), parameters, listing.lines, found.constants))

    def script_class(self, cls: ClassType) -> str:
        if cls not in self._script_classes:
            self._script_classes[cls] = "itself"
            methods = {each.name.rpartition(".")[2]: self.function(each) for each in cls.functions}
            self._script_classes[cls] = digest(sorted(methods.items()))
        return self._script_classes[cls]

    def layer(self, cls: ClassType) -> Fingerprint:
        """Raises `Mismatch` for code that no stock layer has, such as a constant tensor."""
        if cls in self._layers:
            return self._layers[cls]
        methods = {cls: _methods(cls)}
        entries = sorted(filter(FORWARD.fullmatch, methods[cls]))
        found = Fingerprint(methods={((), name): cls for name in entries})
        listings: dict[tuple[Path, str], Any] = {}
        while pending := [key for key in found.methods if key not in listings]:
            for path, name in pending:
                listings[path, name] = None
                if path and FORWARD.fullmatch(name):
                    continue
                if (owner := found.methods[path, name]) not in methods:
                    methods[owner] = _methods(owner)
                listings[path, name] = self._listed(methods[owner][name], found, path)
        graphs = [methods[cls][name].graph for name in entries]
        types = [[plain_name(v.type) for v in (*g.inputs[1:], *g.outputs)] for g in graphs]
        found.structure = digest((types, [item for item in listings.items() if item[1]]))
        self._layers[cls] = found
        return found


def _methods(cls: ClassType) -> dict[str, Function]:
    return {each.name.rpartition(".")[2]: each for each in cls.functions}
