"""Tracing and freezing turn `x.device` into a constant. This lets it move with the model again."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch

from torchshim.migrate.decompile import traits
from torchshim.migrate.decompile.ir import TENSOR, Class, Function, Op, Program, Type, Var
from torchshim.migrate.decompile.ir_edits import reached
from torchshim.migrate.decompile.ir_reader import is_authored
from torchshim.migrate.decompile.names import Names

_ON_THE_CPU = ("lengths", "batch_sizes", "tensor_indices_or_sections")
_UNPACK = traits.kinds("values __getitem__", prim="TupleUnpack ListUnpack")


def weights(program: Program) -> Iterator[torch.Tensor]:
    values = [v for _, module in program.root.named_modules() for v in module.fields.values()]
    if program.is_frozen:
        values += [var.constant for op in program.ops for var in op.inputs]
    return (value for value in values if isinstance(value, torch.Tensor) and value.dim())


def module_methods(program: Program) -> list[tuple[Class, Function]]:
    classes = (cls for cls in program.classes if cls.is_module and cls.instances)
    return [(cls, method) for cls in classes for method in cls.methods.values()]


def is_baked(program: Program, method: Function, op: Op, *words: str) -> bool:
    """Whether the constant may come from tracing or freezing, and not from the author's code."""
    if op.source is not None and is_authored(op.source):
        return program.is_frozen and not any(word in op.source.text for word in words)
    return method.is_traced or (op.source is not None and not op.source.file.startswith("code/"))


def own_tensor(cls: Class, method: Function, device: torch.device) -> Var:
    """A tensor of this module whose device and dtype follow `.to()`. Adds one if there is none.

    A child's tensor will not do, since the user may move or replace that child.
    """
    # State has the dtype and the device of whatever was last assigned to it.
    ops = (op for each in cls.methods.values() for op in each.body.walk())
    state = {op.name for op in ops if op.kind == "prim::SetAttr"}
    fixed = (item for item in cls.instances[0].fields.items() if item[0] not in state)
    held = ((name, value) for name, value in fixed if not cls.members[name].least_dtype)
    floats = (name for name, value in held if getattr(value, "dtype", None) is torch.float32)
    if (name := next(floats, None)) is None:
        name = Names.of_members(cls).new("placement")
        cls.add_attribute(name, TENSOR, torch.empty(0, dtype=torch.float32, device=device))
    return reached(method.body.inputs[0], (name,), TENSOR)


def _needed_on_the_cpu(method: Function) -> set[Var]:
    """The arguments that must be on the CPU, such as lengths, and all that they come from."""
    found: set[Var] = set()
    for op in reversed(list(method.body.walk())):
        if op.operator is not None and not found.isdisjoint(op.outputs):
            found.update(op.inputs)
        found.update(var for name, var in op.arguments.items() if name in _ON_THE_CPU)
    return found


def _free(
    program: Program, cls: Class, method: Function, baked: torch.device, home: torch.device | None
) -> None:
    """`home` is where the weights are, if there are any."""
    body, on_the_cpu = method.body, _needed_on_the_cpu(method)
    unpacking = list(itertools.takewhile(lambda op: op.kind in _UNPACK, body.ops))
    given = [*body.inputs, *(var for op in unpacking for var in op.outputs)]
    argument = next((var for var in given if var.type == TENSOR and var not in on_the_cpu), None)
    reads: dict[bool, Op] = {}
    for op in body.walk():
        positions = [i for i, var in enumerate(op.inputs) if var.equals(baked)]
        if not on_the_cpu.isdisjoint(op.outputs) or not positions:
            continue
        if is_baked(program, method, op, "cpu", "cuda"):
            # An argument that is moved need not be where the model is.
            is_own = argument is None or (op.inputs[0] is argument and home is not None)
            if is_own not in reads:
                owner = own_tensor(cls, method, home or baked) if is_own else argument
                assert owner is not None
                reads[is_own] = Op("prim::device", [owner], [Var(Type("DeviceObj"), "device")])
            op.guess(positions[0], reads[is_own].outputs[0], f"was {baked.type}")
    body.ops[len(unpacking) : len(unpacking)] = reads.values()


def follow_the_device(program: Program) -> None:
    constants = (var.constant for op in program.ops for var in op.inputs)
    found = {value for value in constants if isinstance(value, torch.device)}
    homes = list(dict.fromkeys(tensor.device for tensor in weights(program)))
    # The device that the model was traced on, which its weights may have left since.
    baked = {device for device in found if device.type != "cpu"}
    if not baked and all(home.type == "cpu" for home in homes):
        baked = found
    for cls, method in module_methods(program) if len(baked) == 1 else ():
        _free(program, cls, method, next(iter(baked)), next(iter(homes), None))
