"""The checks that every reader makes on a record, and the errors for a damaged file."""

from __future__ import annotations

from typing import Any

from torchshim.ddp.recording.stacks import Frame
from torchshim.ddp.snapshot import KEY_TYPES, Context, Snapshot

MAX_WORLD_SIZE = 2**20
_MAX_ITERATION = 2**53
TELLTALE_KEYS = KEY_TYPES.keys() - {
    "rank",
    "world_size",
    "iteration",
    "error",
    "master_addr",
    "master_port",
}


class Damage(Exception):
    """What is wrong at one line of a file."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


class Unrelated(Damage):
    """The file is JSON, but about something else."""


def checked_snapshot(record: dict[str, Any], line: int) -> Snapshot:
    try:
        snapshot = Snapshot(record)
    except (TypeError, OverflowError) as error:
        raise Damage(line, f"the maps hold a wrong value: {error}") from None
    rank, world_size = snapshot.rank, snapshot.world_size
    if rank is None or not 0 <= rank < (world_size or MAX_WORLD_SIZE) <= MAX_WORLD_SIZE:
        raise Damage(line, f"rank {rank} of {world_size} is not a rank of a job")
    if not 0 <= (snapshot.iteration or 0) <= _MAX_ITERATION:
        raise Damage(line, f"{snapshot.iteration} is not the number of a step")
    return snapshot


_KINDS = {int: "a whole number", float: "a number", str: "a string", bool: "true or false"}


def checked_field(record: dict[str, Any], key: str, kind: type, line: int) -> Any:
    """None if the key is absent."""
    value = record.get(key)
    if not isinstance(value, ((int, float) if kind is float else kind, type(None))):
        raise Damage(line, f"{key} must be {_KINDS.get(kind, f'a {kind.__name__}')}")
    if isinstance(value, (int, float)) and not abs(value) < 2**63:
        raise Damage(line, f"{key} is out of range")
    return value


def checked_frames(record: dict[str, Any], line: int) -> list[Frame]:
    frames = checked_field(record, "where", list, line) or []
    if not all(isinstance(f, list) and list(map(type, f)) == [str, int, str] for f in frames):
        raise Damage(line, "where must be a list of [file, line, function]")
    return [Frame(*frame) for frame in frames]


def checked_context(record: dict[str, Any], line: int) -> Context:
    """The context that a recorder's first line holds."""
    return Context(
        checked_field(record, "run", str, line),
        checked_field(record, "model", str, line),
        checked_field(record, "started_ns", int, line) or 0,
        tuple(map(str, checked_field(record, "parameter_names", list, line) or ())),
        checked_field(record, "syncs_buffers", bool, line),
    )
