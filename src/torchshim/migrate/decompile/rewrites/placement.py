"""Tracing and freezing turn `x.device` and `x.dtype` into constants. This lets them move again."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import torch

from torchshim.migrate.decompile.editing import reached
from torchshim.migrate.decompile.ir import (
    TENSOR,
    Class,
    Function,
    Op,
    Program,
    Type,
    Var,
    constant,
    pure_call,
)
from torchshim.migrate.decompile.names import Names
from torchshim.migrate.decompile.reading import is_authored

_ON_THE_CPU = ("lengths", "batch_sizes", "tensor_indices_or_sections")
_UNPACK = {"prim::TupleUnpack", "prim::ListUnpack", "aten::values", "aten::__getitem__"}
_DTYPE = Type("ScalarType")


def _weights(program: Program) -> Iterator[torch.Tensor]:
    values = [v for _, module in program.root.named_modules() for v in module.fields.values()]
    if program.is_frozen:
        values += [var.constant for op in program.ops for var in op.inputs]
    return (value for value in values if isinstance(value, torch.Tensor) and value.dim())


def _leading_to(function: Function, ends: Callable[[Op], list[Var]]) -> set[Var]:
    """The values from which those that `ends` picks are computed, without a call in between."""
    found: set[Var] = set()
    for op in reversed(list(function.body.walk())):
        if op.operator is not None and not found.isdisjoint(op.outputs):
            found.update(op.inputs)
        found.update(ends(op))
    return found


def _lengths(op: Op) -> list[Var]:
    return [var for name, var in op.arguments.items() if name in _ON_THE_CPU]


def _cast_again(op: Op) -> list[Var]:
    is_cast = op.kind == "aten::to" and any(var.constant is torch.float32 for var in op.inputs)
    return op.inputs[:1] if is_cast or op.kind == "aten::type_as" else []


class _Placement:
    def __init__(self, program: Program, cls: Class, method: Function) -> None:
        self.program, self.cls, self.method = program, cls, method
        self.on_the_cpu = _leading_to(method, _lengths)
        # What is cast again later was widened on purpose, as in a normalisation.
        self.widened = _leading_to(method, _cast_again)
        unpacking = list(itertools.takewhile(lambda op: op.kind in _UNPACK, method.body.ops))
        given = [*method.body.inputs, *(var for op in unpacking for var in op.outputs)]
        tensors = (var for var in given if var.type == TENSOR and var not in self.on_the_cpu)
        self.argument, self.start = next(tensors, None), len(unpacking)
        self.known: dict[tuple[str, object], Var] = {}
        self.preamble: list[Op] = []

    def is_baked(self, op: Op, *words: str) -> bool:
        """Whether the author did not write the constant, as far as the archive tells."""
        if op.source is not None and is_authored(op.source):
            return self.program.is_frozen and not any(word in op.source.text for word in words)
        has_frame = op.source is not None and not op.source.file.startswith("code/")
        return self.method.is_traced or has_frame

    def computed(self, op: Op) -> Var:
        key = op.kind, op.inputs[0].path or op.inputs[0]
        if key not in self.known:
            self.known[key] = op.outputs[0]
            self.preamble.append(op)
        return self.known[key]

    def own_tensor(self) -> Var:
        """One that shows where `.to()` has put the module. A child's would go with that child."""
        fields = self.cls.instances[0].fields
        floats = (n for n, v in fields.items() if getattr(v, "dtype", None) is torch.float32)
        if (name := next(floats, None)) is None:
            name = Names.of_members(self.cls).new("placement")
            device = next((tensor.device for tensor in _weights(self.program)), "cpu")
            self.cls.add_attribute(name, TENSOR, torch.empty(0, dtype=torch.float32, device=device))
        return reached(self.method.body.inputs[0], (name,), TENSOR)

    def device(self, op: Op) -> Var:
        # An argument that is moved need not be where the model is.
        is_moved = op.inputs[0] is self.argument and any(True for _ in _weights(self.program))
        owner = self.own_tensor() if self.argument is None or is_moved else self.argument
        return self.computed(Op("prim::device", [owner], [Var(Type("DeviceObj"), "device")]))

    def dtype(self, op: Op) -> Var:
        dtype = self.computed(Op("prim::dtype", [self.own_tensor()], [Var(_DTYPE, "dtype")]))
        if self.widened.isdisjoint(op.outputs):
            return dtype
        both = [dtype, constant(torch.float32, _DTYPE)]
        return self.computed(pure_call("promote_types", both, Var(_DTYPE, "wide"), "torch"))

    def run(self, devices: set[torch.device], follows_dtype: bool) -> bool:
        """Returns whether it freed a dtype."""
        for op in self.method.body.walk():
            for index, var in enumerate(op.inputs):
                if isinstance(var.constant, torch.device) and var.constant in devices:
                    if self.is_baked(op, "cpu", "cuda") and self.on_the_cpu.isdisjoint(op.outputs):
                        op.inputs[index] = self.device(op)
                elif var.constant is torch.float32 and follows_dtype and self.is_baked(op, "float"):
                    op.inputs[index] = self.dtype(op)
        self.method.body.ops[self.start : self.start] = self.preamble
        return any(var.hint == "dtype" for var in self.known.values())


def _baked_devices(program: Program) -> set[torch.device]:
    """The device that the model was traced on, which its weights may have left since."""
    constants = (var.constant for op in program.ops for var in op.inputs)
    found = {value for value in constants if isinstance(value, torch.device)}
    on_accelerator = {device for device in found if device.type != "cpu"}
    if on_accelerator:
        return on_accelerator if len(on_accelerator) == 1 else set()
    return found if all(tensor.device.type == "cpu" for tensor in _weights(program)) else set()


def follow_the_model(program: Program) -> None:
    devices = _baked_devices(program)
    # Beside weights of another precision, float32 is a deliberate cast.
    dtypes = {tensor.dtype for tensor in _weights(program) if tensor.is_floating_point()}
    freed = [
        _Placement(program, cls, method).run(devices, dtypes == {torch.float32})
        for cls in program.classes
        if cls.is_module and cls.instances
        for method in cls.methods.values()
    ]
    if any(freed):
        program.notes.append(
            "the archive does not say whether its casts to float32 were meant as such, so they "
            "follow the weights' dtype: before .half(), look for those that must stay float32"
        )
