"""What a diagnosis says."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

_MAX_LISTED = 8


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a job, or worth knowing about it.

    `kind` is "straggler", "unused_parameters", "needless_find_unused", "small_buckets",
    "config_mismatch", "error" or "missing_rank". `severity` is "info", "warning" or "error". A
    straggler's `phase` is "input", "forward" or "backward". Keys of `evidence` end in their unit.
    """

    kind: str
    severity: str
    model: str
    ranks: list[int]
    message: str
    evidence: dict[str, Any]
    phase: str | None = None
    run: str | None = None

    def __str__(self) -> str:
        return f"{self.severity}: {self.kind}: {self.message}"


def some_of(items: Iterable[object]) -> str:
    texts = list(map(str, items))
    more = f" and {len(texts) - _MAX_LISTED} more" if len(texts) > _MAX_LISTED else ""
    return ", ".join(texts[:_MAX_LISTED]) + more


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0-5, 9"."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run]
        for _, run in itertools.groupby(enumerate(ordered), lambda p: p[1] - p[0])
    ]
    spans = (f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {some_of(spans)}"
