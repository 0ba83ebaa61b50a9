"""What the audit says about one file."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class AuditEntry:
    """What one file is and needs. `fails_check` is true if it fails `audit --check`."""

    path: str
    format: str
    methods: list[str] = field(default_factory=list)
    training: bool | None = None
    custom_operators: list[str] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)
    quantized: bool | None = False
    advice: str = ""
    fails_check: bool = False
    uses: list[dict[str, int | str]] = field(default_factory=list)
    only_searched: bool = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A stored pickle may lack `uses`, which has no default on the class to fall back on."""
        vars(self).update({"uses": [], **state})
