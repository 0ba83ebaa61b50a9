"""What a session or `verify` has to say about a trace."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class TraceFinding:
    """One problem with a trace.

    `file` and `line` are in the user's code, or None if the place is unknown. `kind` is
    "tracer_warning", "training_mode", "output_differs", "graph_differs", "trace_fails" or
    "unchecked".
    """

    kind: str
    message: str
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}: " if self.file else ""
        return f"{place}{self.kind}: {self.message}"
