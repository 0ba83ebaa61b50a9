"""Reads a loaded module's objects, classes and typed graphs into a `Program`."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

import torch

from torchshim.errors import TraceError
from torchshim.jit import declarations
from torchshim.jit import ir as libtorch
from torchshim.jit.module import TRANSIENT_BUFFERS, Module
from torchshim.jit.objects import ClassType, Object
from torchshim.jit.source import SourceLocation
from torchshim.jit.tracing_state import TracingState
from torchshim.migrate.decompile.ir import (
    ANY,
    UNDEFINED,
    Block,
    Class,
    EnumValue,
    Function,
    Instance,
    Member,
    NotDecompilable,
    Op,
    Operator,
    Program,
    TupleValue,
    Type,
    TypeCheck,
    Var,
    constant,
)
from torchshim.migrate.decompile.recursion import MAX_NESTING
from torchshim.tensor import Tensor

# nn.Module has these itself.
_BOOKKEEPING = {"training", "_is_full_backward_hook", TRANSIENT_BUFFERS}
# These methods serve only TorchScript's pickling, and would break that of an nn.Module.
_PICKLING = {"__getstate__", "__setstate__"}
_CONSTRUCTING = ("prim::ListConstruct", "prim::DictConstruct")
_FILLING = ("aten::append", "aten::extend", "aten::insert", "aten::_set_item")
# These attributes of a node become its last inputs.
_SETTINGS = {"prim::TupleSlice": ("beg", "end"), "prim::ConstantChunk": ("chunks", "dim")}
_PYTHON_TYPES = {"List": list, "Tuple": tuple, "Dict": dict, "Class": Object}


def plain_name(qualified: str) -> str:
    return re.sub(r"^__torch__\.|___torch_mangle_\d+\.", "", qualified)


def is_authored(source: SourceLocation | None) -> bool:
    """Whether it is a line of scripted source, not a trace's frame or the archive's own text."""
    if source is None or source.file.startswith("code/__torch__"):
        return False
    return not _is_frame(source)


def _is_frame(source: SourceLocation) -> bool:
    """A trace's text for a line repeats the place, as in "model.py(12): forward"."""
    return f"({source.line}): " in source.text


def _hint(debug_name: str) -> str:
    name = debug_name.partition(".")[0]
    return "" if re.fullmatch(r"_?\d*|argument_\d+", name) else name


def _drop_counters(variables: list[Var], parameters: list[Var]) -> None:
    """Restores names: saving turns a function's second `x` into `x0` or `x12`."""
    names = {var.hint for var in variables + parameters}
    names.update(op.name for v in variables if (op := v.made_by("prim::GetAttr")))
    authors = {var.hint for var in parameters}
    for var in variables:
        source = var.op.source if var.op else None
        if source and is_authored(source) and var.hint in re.findall(r"\w+", source.text):
            authors.add(var.hint)
    for var in variables:
        if var.hint not in authors:
            stem = var.hint.rstrip("0123456789")
            shorter = [var.hint[:end] for end in range(len(stem), len(var.hint))]
            known = [name for name in reversed(shorter) if name in authors] or shorter
            var.hint = next((name for name in known if name in names), var.hint)


class _Reader:
    def __init__(self) -> None:
        self.classes: dict[ClassType, Class] = {}
        self.functions: dict[tuple[str, str], Function] = {}
        self.instances: dict[Object, Instance] = {}
        self.containers: dict[int, Any] = {}
        self.depth = 0
        self.has_seen_a_trace = False
        self.operators: dict[tuple[str, str], Operator] = {}

    def type(self, info: declarations.TypeInfo) -> Type:
        cls = None if info.class_type is None else self.cls(info.class_type)
        items = tuple(map(self.type, info.items))
        return Type(info.kind, plain_name(info.name), items, info.fields, info.values, cls)

    def cls(self, handle: ClassType) -> Class:
        if handle in self.classes:
            return self.classes[handle]
        # PlaceholderModule is the class that torch gives to a function that is saved by itself.
        name = plain_name(handle.name).replace("PlaceholderModule", "Model")
        cls = self.classes[handle] = Class(name, is_native=name.startswith("torch.classes."))
        if cls.is_native:
            return cls
        for declared, info in zip(handle.attributes, handle.attribute_types, strict=True):
            roles = {
                "module": declared.is_module,
                "parameter": declared.is_parameter,
                "buffer": declared.is_buffer,
            }
            role = next((role for role, applies in roles.items() if applies), "attribute")
            cls.members[declared.name] = Member(self.type(info), role)
        cls.constants = {key: self.value(item, ANY) for key, item in handle.constants.items()}
        groups = {
            "": handle.functions,
            "forward_pre_hook": handle.forward_pre_hooks,
            "forward_hook": handle.forward_hooks,
        }
        for group, functions in groups.items():
            for declared_function in functions:
                method = self.function(declared_function, cls)
                cls.methods[method.name] = method
                cls.hooks += [(group, method.name)] if group else []
        return cls

    def function(self, declared: declarations.Function, owner: Class | None) -> Function:
        variables: dict[int, Var] = {}
        body = self.block(declared.graph, variables)
        for var, name in zip(body.inputs, declared.parameters, strict=True):
            var.hint = name
        parameters = set(body.inputs)
        _drop_counters([var for var in variables.values() if var not in parameters], body.inputs)
        defaults = {
            var.hint: self.value(declared.defaults[var.hint], var.type)
            for var in body.inputs
            if var.hint in declared.defaults
        }
        is_traced = not any(op.blocks or is_authored(op.source) for op in body.ops)
        name, result = plain_name(declared.name), body.outputs[0].type
        return Function(name, body, result, defaults, declared.keyword_only, owner, is_traced)

    def callee(self, value: libtorch.Value) -> Function:
        declared = value.function
        # Parts that came from different archives may use one name for different code.
        key = declared.name, str(declared.graph)
        if key not in self.functions:
            self.functions[key] = self.function(declared, None)
            self.functions[key].handle = declared
        return self.functions[key]

    def declare(self, values: list[libtorch.Value], variables: dict[int, Var]) -> list[Var]:
        declared = [Var(self.type(value.type_info), _hint(value.debug_name)) for value in values]
        variables.update(zip((value.address for value in values), declared, strict=True))
        return declared

    def block(self, scope: libtorch.Graph | libtorch.Block, variables: dict[int, Var]) -> Block:
        inputs = self.declare(scope.inputs, variables)
        ops = [op for node in scope.nodes if (op := self.op(node, variables)) is not None]
        return Block(inputs, ops, [variables[value.address] for value in scope.outputs])

    def op(self, node: libtorch.Node, variables: dict[int, Var]) -> Op | None:
        kind, values = node.kind, node.outputs
        outputs = self.declare(values, variables)
        if kind == "prim::Uninitialized":
            outputs[0].constant = UNDEFINED
            return None
        if kind == "prim::Constant" and outputs[0].type.kind != "Generator":
            var = outputs[0]
            is_function = var.type.kind == "Function"
            var.constant = (
                self.callee(values[0]) if is_function else self.value(values[0].constant, var.type)
            )
            return None
        inputs = [variables[value.address] for value in node.inputs]
        self.depth += 1
        if self.depth > MAX_NESTING:
            limit = f"branches and loops are nested over {MAX_NESTING} deep"
            raise Op(kind, [], [], source=node.location).refusal(limit)
        blocks = [self.block(block, variables) for block in node.blocks]
        self.depth -= 1
        attributes = node.attributes
        callees = (inputs.pop(0).constant,) if kind == "prim::CallFunction" else ()
        if "Subgraph" in attributes:
            blocks = [self.block(attributes["Subgraph"], {})]
        inputs += [constant(attributes[key]) for key in _SETTINGS.get(kind, ())]
        # A Generator constant is refused later, and the error should name the line that uses it.
        located = values[0].uses[0].user if kind == "prim::Constant" and values[0].uses else node
        source = place if (place := located.location) and place.file else None
        self.has_seen_a_trace |= source is not None and _is_frame(source)
        if kind in _FILLING and source and inputs[0].made_by(*_CONSTRUCTING):
            # An empty container loses its name when it is compiled.
            named = re.match(
                r"\s*(\w+)(\.(append|extend|insert)\(|\[[^=]+\] = )(?!.* for )", source.text
            )
            inputs[0].hint = inputs[0].hint or (named[1] if named else "")
        if kind == "prim::isinstance":
            return TypeCheck(kind, inputs, outputs, source=source, types=tuple(attributes["types"]))
        op = Op(kind, inputs, outputs, blocks, operator=self.operator(node), source=source)
        op.name, op.callees = attributes.get("name", ""), callees
        return op

    def operator(self, node: libtorch.Node) -> Operator | None:
        if (schema := node.schema) is None:
            return None
        key = schema.name, schema.overload
        if key not in self.operators:
            self.operators[key] = Operator(schema, node.defaults, tuple(node.aliased_inputs))
        return self.operators[key]

    def value(self, value: Any, declared: Type) -> Any:
        """The binding gives devices and enums as plain values, so the declared type decides."""
        if isinstance(value, Tensor):
            return value.torch()
        if isinstance(value, Object):
            return self.instance(value)
        if value is not None and declared.kind in ("Optional", "Union"):
            declared = _alternative(value, declared)
        if declared.kind == "DeviceObj":
            return torch.device(value)
        if declared.kind == "Enum":
            return EnumValue(declared, declared.fields[declared.values.index(value)])
        if isinstance(value, tuple):
            types = declared.items if declared.kind == "Tuple" else [ANY] * len(value)
            items = tuple(map(self.value, value, types))
            return TupleValue(declared, items) if declared.fields else items
        first, last = (declared.items[0], declared.items[-1]) if declared.items else (ANY, ANY)
        if isinstance(value, list):
            return [self.value(item, first) for item in value]
        if isinstance(value, dict):
            return {self.value(key, first): self.value(item, last) for key, item in value.items()}
        return value

    def instance(self, handle: Object) -> Instance:
        if handle in self.instances:
            return self.instances[handle]
        cls = self.cls(handle.type)
        instance = self.instances[handle] = Instance(cls, handle)
        cls.instances.append(instance)
        if cls.is_native:
            if "__getstate__" not in handle.methods:
                raise NotDecompilable(f"cannot decompile a {cls.name}: it cannot be pickled")
            instance.fields["state"] = self.value(handle.call("__getstate__"), ANY)
            return instance
        if isinstance(handle, Module):
            cls.is_module, instance.training = True, handle.training
            cls.members = {k: v for k, v in cls.members.items() if k not in _BOOKKEEPING}
            cls.methods = {k: v for k, v in cls.methods.items() if k not in _PICKLING}
        for name, member in cls.members.items():
            value = self.value(handle.read(name), member.type)
            if isinstance(value, (list, dict, tuple, TupleValue)):
                value = self.shared(value, iter(handle.container_addresses(name)))
            instance.fields[name] = value
        return instance

    def shared(self, value: Any, addresses: Iterator[int]) -> Any:
        """Restores the sharing of lists and dicts, of which the binding gives separate copies."""
        if isinstance(value, TupleValue):
            return TupleValue(value.type, self.shared(value.items, addresses))
        if isinstance(value, tuple):
            return tuple(self.shared(item, addresses) for item in value)
        if not isinstance(value, (list, dict)):
            return value
        address = next(addresses)
        for key in range(len(value)) if isinstance(value, list) else value:
            value[key] = self.shared(value[key], addresses)
        return self.containers.setdefault(address, value)


def _alternative(value: Any, union: Type) -> Type:
    """The member of a union that a value belongs to, or ANY if its Python type does not tell."""
    members = [item for item in union.items if item.kind != "None"]
    fitting = (m for m in members if isinstance(value, _PYTHON_TYPES.get(m.kind, ())))
    return members[0] if len(members) == 1 else next(fitting, ANY)


@functools.cache
def _overload(kind: str, result: str, *types: str) -> Operator | None:
    parameters = ", ".join(f"%in{index} : {text}" for index, text in enumerate(types))
    arguments = ", ".join(f"%in{index}" for index in range(len(types)))
    text = f"graph({parameters}):\n  %out : {result} = {kind}({arguments})\n  return (%out)\n"
    return _Reader().operator(libtorch.Graph.parse(text).nodes[0])


def new_op(kind: str, inputs: list[Var], result: Var, like: Op) -> Op:
    """An operator on tensors and plain values, in the overload that libtorch picks for them."""
    spelled = {"Tensor": "Tensor", "String": "str", "None": "NoneType"}
    types = (spelled.get(var.type.kind, var.type.kind.lower()) for var in (result, *inputs))
    return Op(kind, inputs, [result], operator=_overload(kind, *types), source=like.source)


def read_program(module: Module) -> Program:
    if TracingState.current() is not None:  # it would record the decompiler's probes
        raise TraceError(
            "a model cannot be decompiled or exported inside a trace: finish that first"
        )
    reader = _Reader()
    root = reader.instance(module)
    classes, functions = list(reader.classes.values()), list(reader.functions.values())
    return Program(root, classes, functions, "training" not in module, reader.has_seen_a_trace)
