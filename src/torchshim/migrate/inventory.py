"""What a module holds: its tree of slots, their sizes, its methods and its operators."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torchshim._common.trees import leaves
from torchshim.jit.module import TRANSIENT_BUFFERS, Module
from torchshim.jit.objects import Object
from torchshim.tensor import Tensor

_BOOKKEEPING = frozenset({"training", "_is_full_backward_hook", TRANSIENT_BUFFERS})
_PLUMBING = re.compile(
    r"prim::(Constant$|GetAttr|List|Tuple|DictConstruct|Uninitialized|unchecked)"
)
_MAX_VALUE_LENGTH = 60


@dataclass
class TensorEntry:
    name: str
    kind: str  # parameter, buffer, attribute or constant
    shape: list[int]
    dtype: str
    device: str
    elements: int
    bytes: int
    tied_to: str | None


@dataclass
class ModuleEntry:
    """One module. Its totals include its children, but not tensors that were counted earlier."""

    name: str
    class_name: str
    methods: list[str]
    parameters: int = 0
    bytes: int = 0
    tensors: list[TensorEntry] = field(default_factory=list)
    attributes: dict[str, str] = field(default_factory=dict)
    children: list[ModuleEntry] = field(default_factory=list)

    def add(self, tensor: TensorEntry) -> None:
        self.tensors.append(tensor)
        if tensor.tied_to is None:
            self.bytes += tensor.bytes
            self.parameters += tensor.elements if tensor.kind == "parameter" else 0


def _tensors_in(value: Any, path: str, owners: Iterable[Object]) -> Iterator[tuple[str, Tensor]]:
    """The tensors in a value. To avoid cycles, it visits each object once and skips `owners`."""
    entered = set(owners)
    pending = list(leaves(value, path))[::-1]
    while pending:
        name, leaf = pending.pop()
        if isinstance(leaf, Tensor) and _has_shape(leaf):
            yield name, leaf
        elif isinstance(leaf, Object) and leaf not in entered:
            entered.add(leaf)
            for slot in reversed(leaf.type.attributes):
                pending += list(leaves(_read(leaf, slot.name), f"{name}.{slot.name}"))[::-1]


def _has_shape(tensor: Tensor) -> bool:
    try:
        return isinstance(tensor.shape, tuple)
    except TypeError:  # a nested tensor
        return False


def _read(owner: Object, name: str) -> Any:
    try:
        return owner[name]
    except (TypeError, ValueError):  # the C++ state of a packed weight, or a list inside itself
        return ...


class Inventory:
    """Tied weights are listed under each name, and counted under the first."""

    def __init__(self, module: Module, devices: list[str]) -> None:
        self.training, self.devices = module.training, devices
        self._first_names: dict[tuple[int, int], str] = {}
        self.root = self._walk(module, "", ())
        self.operators: Counter[str] = Counter()
        constants: dict[tuple[int, int], Tensor] = {}
        for name in module.methods:
            for node in module.method(name).inlined_graph.all_nodes:
                if not _PLUMBING.match(node.kind):
                    self.operators[node.kind] += 1
                elif node.kind == "prim::Constant":
                    for _, tensor in _tensors_in(node.attributes, "", ()):
                        constants[_memory_of(tensor)] = tensor
        for number, tensor in enumerate(constants.values()):
            self.root.add(self._entry(f"constant {number}", "constant", tensor))

    def _entry(self, name: str, kind: str, tensor: Tensor) -> TensorEntry:
        first = self._first_names.setdefault(_memory_of(tensor), name)
        tied_to = None if first == name else first
        shape, elements = list(tensor.shape), math.prod(tensor.shape)
        return TensorEntry(
            name, kind, shape, tensor.dtype, tensor.device, elements, tensor.nbytes, tied_to
        )

    def _walk(self, module: Module, path: str, parents: tuple[Module, ...]) -> ModuleEntry:
        owners = (*parents, module)
        prefix = f"{path}." if path else ""
        signatures = [module.method(name).signature for name in module.methods]
        entry = ModuleEntry(path, module.type.name, signatures)
        slots = sorted(module.type.attributes, key=lambda a: (not a.is_parameter, a.is_module))
        for slot in slots:
            value = _read(module, slot.name)
            if isinstance(value, Module) and value not in owners:
                entry.children.append(child := self._walk(value, prefix + slot.name, owners))
                entry.parameters += child.parameters
                entry.bytes += child.bytes
                continue
            kind = "parameter" if slot.is_parameter else "buffer" if slot.is_buffer else "attribute"
            tensors = list(_tensors_in(value, prefix + slot.name, owners))
            for name, tensor in tensors:
                entry.add(self._entry(name, kind, tensor))
            if not tensors and value is not None and slot.name not in _BOOKKEEPING:
                opaque = any(x is ... or isinstance(x, (Object, Tensor)) for _, x in leaves(value))
                text = slot.type if opaque else repr(value)
                long = len(text) > _MAX_VALUE_LENGTH
                entry.attributes[slot.name] = text[:_MAX_VALUE_LENGTH] + "..." if long else text
        return entry


def _memory_of(tensor: Tensor) -> tuple[int, int]:
    """Tied weights may be separate tensors over the same bytes."""
    return tensor.data_address or tensor.address, tensor.nbytes
