"""Runs an exported program beside the original."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torchshim._common.out_of_memory import is_out_of_memory
from torchshim.errors import TorchError
from torchshim.jit.module import Module
from torchshim.migrate.copies import return_freed_memory, scratch_copy
from torchshim.migrate.export.dynamic_sizes import Rejection
from torchshim.migrate.export.gradients import calls_autograd
from torchshim.migrate.export.own_weights import OwnWeights, parted_by_saving
from torchshim.migrate.export.refusal import refusal
from torchshim.migrate.export.state import Contents
from torchshim.migrate.export.tf32 import tolerance_for
from torchshim.tracing.arguments import Arguments
from torchshim.tracing.comparison import Comparison, Model

# State that is carried over wrongly may take a few calls to show.
_CALLS_ON_THE_EXAMPLE = 3

Resized = tuple[Arguments, Rejection | None]
"""The example at other sizes, and the rejection to add if the program is wrong there, if any."""


class ProgramCheck:
    """Records the module's results up front. If it rejects an example, its own error is raised."""

    def __init__(
        self, module: Module, method: str, example: Arguments, others: Sequence[Arguments]
    ) -> None:
        self._module, self._method = module, method
        self._needs_grad, self._stated = calls_autograd(module, method), list[Comparison]()
        # Each starts from the module's state, as a first call may settle which sizes it takes.
        for calls in filter(None, [[example] * _CALLS_ON_THE_EXAMPLE, others]):
            with self._original() as original:
                self._stated.append(Comparison(original, calls))

    @contextlib.contextmanager
    def _original(self) -> Iterator[Model]:
        with scratch_copy(self._module) as twin, torch.set_grad_enabled(self._needs_grad):
            yield lambda *args, **kwargs: twin.call(
                self._method, args, kwargs or None, hooks=True, as_torch=True
            )
        return_freed_memory()

    def _expected(self, resized: Sequence[Resized]) -> list[tuple[Comparison, Rejection | None]]:
        found = []
        with self._original() as original:
            for arguments, rejection in resized:
                try:
                    found.append((Comparison(original, [arguments]), rejection))
                except TorchError as error:  # A size that the original rejects proves nothing.
                    if is_out_of_memory(error):
                        raise
        return found

    def run(
        self, program: Any, weights: OwnWeights, resized: Sequence[Resized], hint: str
    ) -> Rejection | None:
        """Compares the program with the module, and then resets its state to the module's.

        At a mismatch it returns the rejection that `resized` gives for those sizes. If there is
        none, it raises, with `hint` at the end of the message.
        """
        series: list[list[tuple[Comparison, Rejection | None]]] = [
            [(each, None)] for each in self._stated
        ]
        if resized:
            weights.release()
            series.append(self._expected(resized))
        weights.renew()
        runnable, parted = program.module(), Contents(parted_by_saving(program))
        tolerance = tolerance_for(program)
        for comparisons in series:
            for comparison, rejection in comparisons:
                with torch.no_grad():
                    mismatch = comparison.mismatch(runnable, tolerance)
                if mismatch is None:
                    continue
                if rejection and not (mismatch.error and is_out_of_memory(mismatch.error)):
                    return rejection
                raise refusal(f"the exported program is wrong {mismatch}{hint}") from mismatch.error
            weights.renew()
        if parted.was_changed_in_place():
            names = ", ".join(map(repr, parted.value))
            raise refusal(f"it writes to memory that {names} share, and saving would separate them")
        return None
