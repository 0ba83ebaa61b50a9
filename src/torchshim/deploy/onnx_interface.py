"""An exported program as ONNX needs it: tensors in, tensors out, and no state of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torchshim._common.trees import leaves
from torchshim.deploy import torch_internals
from torchshim.deploy.input_rules import InputRules
from torchshim.deploy.job import unique_names
from torchshim.deploy.onnx_operators import Assertions, OnnxInterpreter
from torchshim.deploy.program_state import Held, Writes, held_tensors
from torchshim.migrate.export.refusal import refusal
from torchshim.migrate.torch_internals import memory_of

_NUMBERS: dict[Any, torch.dtype] = {
    (bool, torch.SymBool): torch.bool,
    (int, torch.SymInt): torch.int64,
    (float, torch.SymFloat): torch.float64,
}


def _is_output(value: object) -> bool:
    return isinstance(value, (torch.Tensor, *_NUMBERS))


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    dtype = next(dtype for types, dtype in _NUMBERS.items() if isinstance(value, types))
    return torch.scalar_tensor(value, dtype=dtype)


def _require_unshared(state: Sequence[Held], held: Sequence[Held]) -> None:
    owners = {memory_of(each.tensor): each.attribute for each in state}
    for each in held:
        owner = owners.get(memory_of(each.tensor), each.attribute)
        if owner != each.attribute:
            raise refusal(
                f"it writes to memory that {owner!r} and {each.attribute!r} share, "
                "but the inputs of an ONNX model are separate"
            )


class Interface:
    """The names of an ONNX model's inputs and outputs, each list in the model's order."""

    def __init__(
        self, program: torch.export.ExportedProgram, inputs: list[str], writes: Writes
    ) -> None:
        _require_unshared(writes.state, held_tensors(program))
        self._program, self.writes = program, writes
        nodes = zip(
            program.graph.output_node().args[0],
            program.graph_signature.output_specs,
            strict=True,
        )
        self._results = [
            each.meta["val"] if isinstance(each, torch.fx.Node) else each
            for each, spec in nodes
            if spec.kind.name == "USER_OUTPUT"
        ]
        numbered = torch_internals.unflattened(program, range(len(self._results)))
        paths = {number: path for path, number in leaves(numbered, "output")}
        results = [(paths[number], value) for number, value in enumerate(self._results)]
        self.inputs = inputs
        self.outputs = unique_names([path for path, value in results if _is_output(value)], inputs)
        self.texts = {path: value for path, value in results if isinstance(value, str)}
        """The strings in the result. They are the same in each call, and are left out."""
        self.state = [f"state.{each.attribute}" for each in writes.state]
        self.next_state = [f"next_{name}" for name in self.state]
        self.changed = [f"changed.{inputs[index]}" for index in writes.arguments]

    @property
    def all_outputs(self) -> list[str]:
        return [*self.outputs, *self.next_state, *self.changed]

    def result(self, outputs: Sequence[torch.Tensor]) -> Any:
        """What the program would return, from the values of `self.outputs`."""
        remaining = iter(outputs)

        def value(known: Any) -> Any:
            if not _is_output(known):
                return known
            if not isinstance(known, torch.Tensor):
                return next(remaining).item()
            return torch.view_as_complex(next(remaining)) if known.is_complex() else next(remaining)

        return torch_internals.unflattened(self._program, list(map(value, self._results)))


class Stateless(torch.nn.Module):
    """Takes the tensors of `Interface.inputs` and `state`, and gives those of `all_outputs`."""

    def __init__(
        self, program: torch.export.ExportedProgram, writes: Writes, rules: InputRules
    ) -> None:
        super().__init__()
        self._parts = program, writes, rules  # In a tuple, so that it gains no submodule.
        changing = {each.placeholder for each in writes.state}
        for each in held_tensors(program):
            if each.placeholder not in changing:
                self.register_buffer(each.placeholder, each.tensor.detach())
        self.eval()

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        program, writes, rules = self._parts
        inputs, count, assertions = list(tensors), len(rules.names), Assertions()
        assertions.require_rules(rules, inputs)
        written = [*range(count, len(inputs)), *writes.arguments]
        for index in written:
            inputs[index] = inputs[index].clone()
        held = dict(self.named_buffers(remove_duplicate=False))
        held.update(zip([each.placeholder for each in writes.state], inputs[count:], strict=True))
        given, values = iter(inputs), list[Any]()
        for spec in program.graph_signature.input_specs:
            if hasattr(spec.arg, "value"):
                values.append(spec.arg.value)
            else:
                is_given = spec.kind.name == "USER_INPUT"
                values.append(next(given) if is_given else held.get(spec.arg.name))
        results = OnnxInterpreter(program.graph_module, assertions).run(*values)
        outputs = [_as_tensor(each) for each in results if _is_output(each)]
        first, *others = [*outputs, *(inputs[index] for index in written)]
        return tuple(each.clone() for each in [assertions.guarding(first), *others])
