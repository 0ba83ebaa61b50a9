"""Runs an exported program beside the original."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

import torch

from torchshim.errors import TorchError
from torchshim.jit.module import Module
from torchshim.migrate.export.refusal import refusal
from torchshim.migrate.export.state import restored_afterwards
from torchshim.tracing.comparison import Comparison
from torchshim.tracing.example import Arguments

# State that is carried over wrongly may take a few calls to show.
_CALLS_ON_THE_EXAMPLE = 3


def _at_other_sizes(program: torch.export.ExportedProgram, example: Arguments) -> list[Arguments]:
    """The example with its dynamic dimensions changed, by repeating or dropping slices."""
    if not program.range_constraints:
        return []
    user_inputs = set(program.graph_signature.user_inputs)
    inputs = (node.meta.get("val") for node in program.graph.nodes if node.name in user_inputs)
    shapes = [fake.shape for fake in inputs if isinstance(fake, torch.Tensor)]
    other: dict[Any, int] = {}
    for shape, array in zip(shapes, example.arrays(), strict=True):
        for size, actual in zip(shape, array.shape, strict=True):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                bounds = program.range_constraints[size.node.expr]
                fitting = (n for n in (actual + 1, actual - 1) if bounds.lower <= n <= bounds.upper)
                other.setdefault(size.node.expr, next(fitting, actual))
    remaining = iter(shapes)

    def resized(tensor: torch.Tensor) -> torch.Tensor:
        for axis, size in enumerate(next(remaining)):
            if isinstance(size, torch.SymInt) and (wanted := size.node.expr.subs(other)).is_number:
                rows = torch.arange(int(wanted), device=tensor.device) % tensor.shape[axis]
                tensor = tensor.index_select(axis, rows)
        return tensor

    return [example.fresh().map_arrays(resized)]


class Check:
    """Runs a copy of the module at once, and raises its own error if it rejects an example."""

    def __init__(
        self, module: Module, method: str, example: Arguments, others: Sequence[Arguments]
    ) -> None:
        self._module, self._method, self._example = copy.deepcopy(module), method, example
        planned = [*[example] * _CALLS_ON_THE_EXAMPLE, *others]
        with torch.no_grad():
            self._comparisons = [Comparison(self._original, planned)]

    def _original(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._module.call(self._method, args, kwargs or None, hooks=True, as_torch=True)

    @torch.no_grad()
    def require_match(self, program: torch.export.ExportedProgram, hint: str) -> None:
        """Leaves the program's state as it was. `hint` follows the report of a difference."""
        for arguments in _at_other_sizes(program, self._example):
            with contextlib.suppress(TorchError):  # a size that the original rejects proves nothing
                self._comparisons.append(Comparison(self._original, [arguments]))
        runnable = program.module()
        held = [*program.state_dict.values(), *program.constants.values(), *runnable.buffers()]
        with restored_afterwards(held):
            for comparison in self._comparisons:
                if mismatch := comparison.mismatch(runnable):
                    raise refusal(f"the exported program is wrong {mismatch}{hint}")
