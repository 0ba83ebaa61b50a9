"""The steps that turn gathered columns into a batch."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torchshim._common.numpy_arrays import Array
from torchshim.data.dataset_snapshot import DatasetSnapshot

Step = tuple[Callable[..., Any], tuple[int, ...]]


class Source:
    """A step that reads the dataset itself."""

    def __call__(self, *arguments: Any) -> Any:
        raise NotImplementedError

    def copied(self, snapshot: DatasetSnapshot) -> Callable[..., Any]:
        """Returns this step, reading from a private copy of its data. Raises `NoSnapshot`."""
        raise NotImplementedError


def _facts(constant: Any) -> object:
    if isinstance(constant, (torch.Tensor, np.ndarray)):
        return type(constant), constant.dtype, constant.shape, repr(constant.tolist())
    return type(constant), repr(constant)


@dataclasses.dataclass
class Program:
    """Steps over numbered values: the rows, random draws, columns, constants, then step results.

    A step raises an error for any batch that it cannot make exactly as torch would.
    """

    constants: list[Any]
    steps: Sequence[Step]
    outputs: Sequence[int]
    draws: int = 0  # the most 32-bit random words that one row uses
    # The words for each row, if rows differ in that.
    count_draws: Callable[[Array], Array] | None = None

    ROWS, DRAWS, FIRST_COLUMN = 0, 1, 2

    def __post_init__(self) -> None:
        used = {*self.outputs, *(slot for _, slots in self.steps for slot in slots)}
        self.uses_rows = self.ROWS in used
        self._calls = [(f, operator.itemgetter(*slots), len(slots) > 1) for f, slots in self.steps]

    def __call__(self, columns: list[Any], rows: bytes, draws: Array | None = None) -> list[Any]:
        numbers = np.frombuffer(bytearray(rows), np.int64) if self.uses_rows else None
        values = [numbers, draws, *columns, *self.constants]
        for function, pick, has_several in self._calls:
            values.append(function(*pick(values)) if has_several else function(pick(values)))
        return [values[slot] for slot in self.outputs]

    def does_the_same_as(self, other: Program) -> bool:
        """Whether both compute the same from their columns, without using row numbers or draws."""
        if (
            self.uses_rows
            or self.draws
            or (self.steps, self.outputs) != (other.steps, other.outputs)
        ):
            return False
        return list(map(_facts, self.constants)) == list(map(_facts, other.constants))

    def copied(self, snapshot: DatasetSnapshot) -> Program:
        steps = [(snapshot.of(f) if isinstance(f, Source) else f, s) for f, s in self.steps]
        return dataclasses.replace(self, steps=steps)
