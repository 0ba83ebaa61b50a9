"""The results of a diagnosis, `Finding` and `Summary`, and helpers that word them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

_MAX_LISTED = 8


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a job, or worth knowing about it.

    `docs/ddp-findings.md` lists the values of `kind`. `severity` is "info", "warning" or "error". A
    straggler's `phase` is "input", "forward", "backward" or "optimizer". A key of `evidence` that
    holds a time ends in its unit. `file` and `line` are of the innermost frame of the user's own
    code, or None.
    """

    kind: str
    severity: str
    model: str
    ranks: list[int]
    message: str
    evidence: dict[str, Any]
    phase: str | None = None
    run: str | None = None
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.severity}: {self.kind}: {self.message}"


@dataclass(frozen=True)
class Summary:
    """Where the time of one run of one model goes.

    `step_ms` has the "mean", "p50" and "p95" of one optimizer step after the warm-up. `shares` has
    the fractions of the wall clock in "data", "forward", "backward", "wait", "optimizer",
    "evaluation" and "other". `micro_steps` is the number of forward passes in a step. Each is None
    if the records do not show it. `status` is "finished", "running", "stopped" or "unknown".
    """

    run: str
    model: str
    world_size: int
    status: str
    verdict: str
    step_ms: dict[str, float] | None
    shares: dict[str, float] | None
    micro_steps: int | None


def ms(milliseconds: float) -> str:
    if milliseconds >= 10_000:
        return f"{milliseconds / 1000:,.1f} s"
    return f"{milliseconds:,.{0 if milliseconds >= 100 else 1}f} ms"


def some_of(items: Iterable[object]) -> str:
    texts = list(map(str, items))
    more = f" and {len(texts) - _MAX_LISTED} more" if len(texts) > _MAX_LISTED else ""
    return ", ".join(texts[:_MAX_LISTED]) + more


def who_does(ranks: Iterable[int], singular: str, plural: str) -> str:
    """Such as "Rank 3 takes" or "Ranks 0, 1 take"."""
    listed = list(ranks)
    return f"{name_ranks(listed).capitalize()} {singular if len(listed) == 1 else plural}"


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0-5, 9"."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run]
        for _, run in itertools.groupby(enumerate(ordered), lambda p: p[1] - p[0])
    ]
    spans = (f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {some_of(spans)}"
