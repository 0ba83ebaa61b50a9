"""Turns XNNPACK's packed weights, which `optimize_for_mobile` makes, into ordinary layers.

A packed weight is pickled as the arguments of the operator that packed it: the original weight and
bias, the layer's settings, and the bounds of an activation that was fused into the layer.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torchshim.migrate.revival import archive_code as code
from torchshim.migrate.revival import pickles
from torchshim.migrate.revival.archive_code import Records
from torchshim.migrate.revival.pickles import Call, Global, Instance, Storage

PACKED = re.compile(r"ops\.prepacked\.|torch\.classes\.xnnpack\.")
_CONTEXTS = "__torch__.torch.classes.xnnpack"
CONTEXTS_RECORD = code.record_of(_CONTEXTS)

_RUN = code.call_pattern(r"ops\.prepacked\.(\w+)_clamp_run")
_PACK = code.call_pattern(r"ops\.prepacked\.(\w+)_clamp_prepack")
_ADD_RELU = code.call_pattern(r"torch\._add_relu(_?)")
_DECLARATION = re.compile(rf"  \S+ [:=] {re.escape(_CONTEXTS)}\.\w+")
_ATTRIBUTE = re.compile(r'(.+)\.(\w+)|getattr\((.+), "([^"]+)"\)')
_LITERAL = re.compile(r"None|[-+\d.e\[\], ]+")


class _Kind(NamedTuple):
    """`call` takes the input, the weight, the bias and the `settings` that follow them."""

    layer: str
    attribute: str
    settings: int
    call: str


_KINDS = {
    "linear": _Kind("linear.Linear", "linear", 0, "torch.linear({}, {}, {})"),
    "conv2d": _Kind("conv.Conv2d", "conv", 4, "torch.conv2d({}, {}, {}, {}, {}, {}, {})"),
    # The packed form has the dilation before the groups, and torch's operator after them.
    "conv2d_transpose": _Kind(
        "conv.ConvTranspose2d",
        "conv_transpose",
        5,
        "torch.conv_transpose2d({0}, {1}, {2}, {3}, {4}, {5}, {7}, {6})",
    ),
}


class Unreadable(ValueError):
    """A use of a packed weight that `optimize_for_mobile` does not write."""


def _is_context(value: Any) -> bool:
    return isinstance(value, Instance) and value.cls.module == _CONTEXTS


def _literal(value: Any) -> str:
    if isinstance(value, Call):  # a typed list
        value = value.arguments[0]
    if isinstance(value, list):
        return str([int(item) for item in (value * 2 if len(value) == 1 else value)])
    if not isinstance(value, (int, float, type(None))):
        raise Unreadable
    return repr(value) if value is None or math.isfinite(value) else f'float("{value}")'


def _activated(result: str, low: str, high: str) -> str:
    if low == high == "None":
        return result
    if low in ("0", "0.", "0.0") and high == "None":
        return f"torch.relu({result})"
    if low in ("0", "0.", "0.0") and high in ("6", "6.", "6.0"):
        return f"torch.relu6({result})"
    return f"torch.{'clamp' if 'None' in (low, high) else 'hardtanh'}({result}, {low}, {high})"


def _as_function(kind: _Kind, given: str, arguments: Sequence[str]) -> str:
    """The call as a plain operator. Archives omit trailing arguments that are None."""
    *operands, low, high = [*arguments, *["None"] * (kind.settings + 4 - len(arguments))]
    return _activated(kind.call.format(given, *operands), low, high)


def _split_add_relu(in_place: str, arguments: list[str]) -> str:
    """The fused operator has no derivative."""
    return f"torch.relu{in_place}(torch.add{in_place}({', '.join(arguments)}))"


class _Unpacker:
    def __init__(self, records: Records) -> None:
        self.records = records
        self.data = pickles.loads(records["data.pkl"])
        self.constants = list(pickles.loads(records["constants.pkl"]))
        self.instances = pickles.instances_in(self.data)
        self.text = code.text_of(records)
        # Archives call unnamed variables `_0`, `_1` and so on. New ones continue the count.
        last = max(map(int, re.findall(r"\b_(\d+)\b", self.text)), default=0)
        self.numbers = itertools.count(last + 1)
        self.weights: dict[tuple[Any, ...], Call] = {}
        self.layers: dict[tuple[Any, ...], str] = {}
        self.enter_class(None)

    def enter_class(self, cls: Global | None) -> None:
        found = [each for each in self.instances if each.cls == cls]
        # A module with its own `__setstate__` would not restore a new attribute.
        self.owners = found if all(isinstance(each.state, dict) for each in found) else []
        self.declarations: list[str] = []
        self.enter_function("")

    def enter_function(self, receiver: str) -> None:
        self.receiver = receiver
        self.variables: dict[str, str] = {}

    def unused_record(self, pattern: str) -> int:
        return next(n for n in itertools.count() if pattern.format(n) not in self.records)

    def parameter(self, tensor: Call, folder: str) -> Call:
        """A tensor like this one, with a storage of its own among the attributes' records."""
        storage, offset, size, stride, _, *rest = tensor.arguments
        label, dtype, key, *others = storage.fields
        if f"{folder}/{key}" not in self.records:
            raise ValueError(f"it is damaged, as its record {folder}/{key} is missing")
        new_key = f"unpacked{self.unused_record('data/unpacked{}')}"
        self.records[f"data/{new_key}"] = self.records[f"{folder}/{key}"]
        copy = Storage((label, dtype, new_key, *others))
        return Call(tensor.function, (copy, offset, size, stride, True, *rest))

    def layer_class(self, kind: _Kind, settings: Sequence[str], names: Sequence[str]) -> Global:
        """Adds a class that looks like a traced layer, so that the decompiler recognises it."""
        module, name = kind.layer.split(".")
        qualifier = f"__torch__.torch.nn.modules.{module}.___torch_mangle_{{}}"
        cls = Global(qualifier.format(self.unused_record(code.record_of(qualifier))), name)
        bias = "self.bias" if "bias" in names else "None"
        lines = [
            f"class {name}(Module):",
            f"  __parameters__ = {list(names)}",
            "  __buffers__ = []",
            *(f"  {each} : Tensor" for each in names),
            "  training : bool",
            f"  def forward(self: {cls}, input: Tensor) -> Tensor:",
            f"    return {kind.call.format('input', 'self.weight', bias, *settings)}\n",
        ]
        self.records[code.record_of(cls.module)] = "\n".join(lines).encode()
        return cls

    def layer(self, kind: _Kind, contexts: list[Instance], folder: str, settings: list[str]) -> str:
        """Gives each owner a layer for its packed weight, once. Returns the attribute's name."""

        def place(tensor: Call | None) -> tuple[Any, ...] | None:
            if tensor is None:
                return None
            storage, offset, size, stride, *_ = tensor.arguments
            return folder, storage.fields[2], offset, size, stride

        tensors = [place(tensor) for each in contexts for tensor in each.state[:2]]
        if (key := (self.owners[0].cls, kind, *settings, *tensors)) in self.layers:
            return self.layers[key]
        names = (f"{kind.attribute}{n}" for n in itertools.count(1))
        taken = self.owners[0].state
        name = next(n for n in names if n not in taken and f" def {n}(" not in self.text)
        has_bias = contexts[0].state[1] is not None
        cls = self.layer_class(kind, settings, ["weight", "bias"][: 1 + has_bias])
        for owner, context in zip(self.owners, contexts, strict=True):
            weight, bias = context.state[:2]
            # Freezing also merges biases that are merely equal, so only weights stay tied.
            if (where := (owner, place(weight))) not in self.weights:
                self.weights[where] = self.parameter(weight, folder)
            state = {"weight": self.weights[where], "training": False}
            state |= {"bias": self.parameter(bias, folder)} if has_bias else {}
            owner.state[name] = Instance(cls, state)
        self.declarations.append(f"  {name} : {cls}")
        self.layers[key] = name
        return name

    def objects(self, expression: str) -> list[Instance]:
        """What a chain of attributes gives for each owner, if that is a module or an object."""
        expression = self.variables.get(expression, expression)
        if expression == self.receiver:
            return self.owners
        if not (read := _ATTRIBUTE.fullmatch(expression)):
            return []
        states = [each.state for each in self.objects(read[1] or read[3])]
        found: list[Any] = [
            state.get(read[2] or read[4]) for state in states if isinstance(state, dict)
        ]
        return found if all(isinstance(each, Instance) for each in found) else []

    def contexts(self, expression: str) -> tuple[list[Instance], str]:
        """The expression's packed weight for each owner, and the folder of their tensors."""
        found, folder = self.objects(expression), "data"
        if constant := re.fullmatch(r"CONSTANTS\.c(\d+)", expression):
            found = [self.constants[int(constant[1])]] * len(self.owners)
            folder = "constants"
        return found if all(map(_is_context, found)) else [], folder

    def run(self, operator: str, arguments: list[str]) -> str:
        kind, (given, packed) = _KINDS[operator], arguments
        packed = self.variables.get(packed, packed)
        if packing := _PACK.match(packed):
            return _as_function(kind, given, code.arguments_at(packed, packing.end())[0])
        contexts, folder = self.contexts(packed)
        found = {(each.state[1] is None, *map(_literal, each.state[2:])) for each in contexts}
        if len(found) != 1 or len(contexts[0].state) != kind.settings + 4:
            raise Unreadable
        *settings, low, high = map(_literal, contexts[0].state[2:])
        layer = self.layer(kind, contexts, folder, settings)
        return _activated(f"{self.receiver}.{layer}.forward({given})", low, high)

    def pack_later(self, indent: str, variable: str, call: str, start: int) -> Iterator[str]:
        """Evaluates the arguments where the weight was packed, and keeps them for its use."""
        arguments = code.arguments_at(call, start)[0]
        for index, argument in enumerate(arguments):
            if not _LITERAL.fullmatch(argument):
                arguments[index] = f"_{next(self.numbers)}"
                yield f"{indent}{arguments[index]} = {argument}"
        self.variables[variable] = f"{call[:start]}{', '.join(arguments)})"

    def statement(self, line: str) -> str:
        if _DECLARATION.fullmatch(line):
            return ""
        line = code.replace_calls(line, _RUN, self.run)
        line = code.replace_calls(line, _ADD_RELU, _split_add_relu)
        if assignment := re.fullmatch(r"( {2,})(\w+) = (.+)", line):
            indent, variable, value = assignment.groups()
            if packing := _PACK.match(value):
                return "\n".join(self.pack_later(indent, variable, value, packing.end()))
            if self.contexts(value)[0]:
                self.variables[variable] = value
                return f"{indent}pass"
            if _ATTRIBUTE.fullmatch(value) and self.objects(value):
                self.variables[variable] = value
        if PACKED.search(code.without_strings(line)):
            raise Unreadable
        return line

    def rewrite(self, record: str) -> None:
        qualifier = record.removeprefix("code/").removesuffix(".py").replace("/", ".")
        lines = code.lines_of(self.records, record)
        declarations: dict[int, list[str]] = {}
        for number, line in enumerate(lines):
            if line.startswith(("class ", "def ")):
                module = re.fullmatch(r"class (\w+)\(Module\):", line)
                self.enter_class(Global(qualifier, module[1]) if module else None)
            elif method := re.match(r"  def \w+\((\w+)", line):
                if not self.receiver:
                    declarations[number] = self.declarations
                self.enter_function(method[1])
            try:
                lines[number] = self.statement(line)
            except (Unreadable, LookupError, TypeError, AttributeError):
                raise Unreadable(f"{record}:{number + 1}: {line.strip()}") from None
        for number, declared in declarations.items():
            lines[number] = "\n".join([*declared, lines[number]])
        code.replace_lines(self.records, record, lines)

    def finish(self) -> None:
        for owner in self.instances:
            if isinstance(owner.state, dict):
                owner.state = {k: v for k, v in owner.state.items() if not _is_context(v)}
        self.records["data.pkl"] = pickles.dumps(self.data)
        constants = tuple(None if _is_context(each) else each for each in self.constants)
        self.records["constants.pkl"] = pickles.dumps(constants)


def unpack_layers(records: Records) -> int:
    """Rewrites the records, and returns how many layers they have gained. Raises Unreadable."""
    unpacker = _Unpacker(records)
    for record in list(filter(code.is_code, records)):
        unpacker.rewrite(record)
    unpacker.finish()
    records.pop(CONTEXTS_RECORD, None)
    return len(unpacker.layers)
