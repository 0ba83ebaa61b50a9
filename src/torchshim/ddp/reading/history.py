"""What reading gives besides snapshots: above all a rank's steps, and how it fared."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchshim.ddp.recording.stacks import Frame
from torchshim.ddp.snapshot import Snapshot


class Skimmed(NamedTuple):
    """The `TIMING_KEYS` of records that were otherwise like one snapshot."""

    like: Snapshot
    table: Any


class Note(NamedTuple):
    """Where the training thread was, `at_ms` after the recording began."""

    at_ms: int
    begun: int
    done: int
    phase: str | None
    still_s: float
    where: list[Frame]
    cpu_wait_ms: int
    optimizer_steps: int  # since the last all-reduce
    is_busy: bool  # with batches or collectives, though without progress


# Pickled snapshots hold one, so a new field needs a plain default.
@dataclass(eq=False)
class History:
    started_ns: int
    group: int = 0  # the global rank of the first member of the model's process group
    device: str = "cpu"
    python_reducer: bool = False
    hang_after_s: float | None = None
    global_rank: int | None = None
    is_running: bool = False  # when it was read

    counts: Any = None  # rows of step, iteration, forwards and optimizer_steps
    times_ms: Any = None  # rows as in STEP_TIMES
    iterations: tuple[int, int] = (0, 0)  # of its first and last snapshot
    first_step_ms: int = 0
    last_step_ms: int = 0

    notes: list[Note] = field(default_factory=list)
    end: Note | None = None
    exception: str | None = None
    is_status_unseen: bool = False
    signal_stack: list[Frame] | None = None
    was_frozen: bool = False  # by a call that held the GIL
    was_signalled: bool = False

    @property
    def last_ms(self) -> int:
        latest = [note.at_ms for note in (*self.notes[-1:], self.end) if note]
        return max([self.last_step_ms, *latest])

    @property
    def cpu_wait_share(self) -> float:
        """Of the time, in which the training thread was ready to run but had no core."""
        note = self.end or next(reversed(self.notes), None)
        return min(1, note.cpu_wait_ms / note.at_ms) if note and note.at_ms > 0 else 0

    def __eq__(self, other: object) -> bool:
        """Two readings of one recording are equal, so that its snapshots are."""
        return isinstance(other, History) and self.started_ns == other.started_ns

    def __hash__(self) -> int:
        return hash(self.started_ns)
