"""What the writer of each format is given, and what it gives back."""

from __future__ import annotations

import base64
import contextlib
import pathlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from torchshim._common.out_of_memory import is_out_of_memory
from torchshim._common.trees import leaves
from torchshim.deploy.free_axes import FreeAxes
from torchshim.deploy.input_rules import InputRules
from torchshim.deploy.sources import RejectedInputs, Source
from torchshim.deploy.trials import Trials
from torchshim.errors import TorchError
from torchshim.migrate.export.export import Export
from torchshim.migrate.export.refusal import NotExportable, refusal
from torchshim.migrate.export.tf32 import tolerance_for


def unique_names(paths: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """Identifiers such as `state_0` for paths such as `state[0]`."""
    names, used = [], set(taken)
    for path in paths:
        name = re.sub(r"\W+", "_", path).rstrip("_") or "input"
        while name in used:
            name += "_"
        used.add(name)
        names.append(name)
    return names


@dataclass
class Job:
    """One export. The writer creates `path` and any companion files in a scratch folder.

    They are copied to `destination` and beside it once the writer has checked them.
    """

    source: Source
    method: str
    axes: FreeAxes
    path: pathlib.Path
    destination: pathlib.Path
    report: Callable[[str], None]
    notes: list[str] = field(default_factory=list)
    matched: dict[str, list[int]] = field(default_factory=dict)
    """For each free axis, the sizes at which the file gave the original's results."""
    usage: list[str] = field(default_factory=list)
    """Lines of Python that call the file, where that is not obvious."""
    _tolerance: float = 0.0

    def _leaves(self) -> list[tuple[str, Any]]:
        arguments = self.axes.arguments.items()
        return [each for name, argument in arguments for each in leaves(argument, name)]

    @property
    def input_names(self) -> list[str]:
        return unique_names(path for path, x in self._leaves() if isinstance(x, torch.Tensor))

    def rules(self, program: torch.export.ExportedProgram) -> InputRules:
        return InputRules(program, self.input_names)

    def trials(self, rules: InputRules) -> Trials:
        return Trials(self.source, self.method, self.axes, rules, self._tolerance)

    def _export(self) -> Export:
        axes = self.axes
        if axes.shared_names:
            # A `Dim` makes axes equal, but torch refuses one if the model rules out any size.
            with contextlib.suppress(NotExportable):
                return self.source.export(self.method, axes.example, axes.for_torch(joined=True))
        return self.source.export(self.method, axes.example, axes.for_torch())

    def program(self) -> torch.export.ExportedProgram:
        try:
            program, notes = self._export()
        except TorchError as error:
            is_rejection = isinstance(error, RejectedInputs) or not isinstance(error, NotExportable)
            if self.axes.has_grown and is_rejection and not is_out_of_memory(error):
                self._blame_growth(error)
            raise
        self.notes += notes
        self._tolerance = tolerance_for(program)
        return program

    def _blame_growth(self, error: Exception) -> None:
        with self.source.copy_of(self.method) as original:
            self.axes.stated.passed_to(original)
        raise refusal(
            f"it takes {self.axes.stated.describe()}, but not {self.axes.example.describe()} "
            f"({str(error).strip().splitlines()[-1]}); free all the axes that must be equal, "
            "or give an example in which no free axis has size 1"
        ) from error

    def note_fixed_arguments(self) -> None:
        """Adds a note that each non-tensor argument is fixed at the example's value."""
        plain = [(path, x) for path, x in self._leaves() if not isinstance(x, torch.Tensor)]
        if plain:
            fixed = ", ".join(f"{path} is always {value!r}" for path, value in plain)
            self.notes.append(f"only tensors are inputs, so {fixed}")

    def extra_texts(self, reader: str) -> dict[str, str]:
        """The source's extra files as text. `reader` names the call that reads them, for a note."""
        files, texts = self.source.extra_files, {}
        for name, content in files.items():
            try:
                texts[name] = content.decode()
            except UnicodeDecodeError:
                encoded = f"{name}.base64"
                while encoded in files:
                    encoded += "_"
                texts[encoded] = base64.b64encode(content).decode()
                self.notes.append(
                    f"a {self.path.suffix} file holds only text, "
                    f"so the extra file {name} is {encoded}"
                )
        if texts:
            self.notes.append(f"{reader} reads {', '.join(texts)}")
        return texts
