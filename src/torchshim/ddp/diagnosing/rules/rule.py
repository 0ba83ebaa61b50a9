"""The types that every rule uses: `Rule` and `Claim`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.recording.stacks import Frame, users_frames


@dataclass(frozen=True)
class Claim:
    """What a rule has found. A finding's message is the headline and then the details."""

    severity: str
    ranks: list[int]
    headline: str  # a sentence without its full stop, with which a report may open
    details: str
    evidence: dict[str, Any]
    _: KW_ONLY
    phase: str | None = None
    where: Sequence[Frame] = ()
    cause: str | None = None
    gain_ms: float | None = None  # what the advised fix would save in a step
    is_limit: bool = False  # `gain_ms` is an upper bound
    doubt: str | None = None  # a harmless explanation that may hold instead

    @property
    def line(self) -> Frame | None:
        return next(iter(users_frames(self.where)), None)


Condition = Callable[[Case, Claim, Claim], bool]
"""Takes a rule's own claim and another rule's, and says whether the first covers the second."""


@dataclass(frozen=True)
class Rule:
    kind: str
    find: Callable[[Case], Iterable[Claim]]
    supersedes: Mapping[str, Condition] = field(default_factory=dict)  # by kind


def always(case: Case, own: Claim, other: Claim) -> bool:
    return True


def at_same_line(case: Case, own: Claim, other: Claim) -> bool:
    return own.line is not None and own.line == other.line
