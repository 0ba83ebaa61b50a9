"""Places in the source that a node came from."""

from __future__ import annotations

from typing import NamedTuple


class SourceLocation(NamedTuple):
    """The line that a node was compiled or traced from. `text` is what libtorch kept of it."""

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        code = self.text.strip()
        # A trace has no code to show: its text repeats the place, then names the function.
        function = code.partition(f"({self.line}): ")[2]
        return f"{self.file}:{self.line}" + (f" in {function}" if function else f": {code}")


def source_from(reply: tuple[str, int, str] | None) -> SourceLocation | None:
    return None if reply is None else SourceLocation(*reply)
