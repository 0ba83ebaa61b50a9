"""What became of each rank's process, as far as its records show."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from torchshim.ddp.diagnosing.jobs import Job, RankRecords
from torchshim.ddp.reading.history import History
from torchshim.ddp.recording.record_format import CONFIRMATION_SECONDS
from torchshim.ddp.recording.stacks import Frame, telling_frames
from torchshim.ddp.snapshot import context_of

# A loader's own timeout or lost connection is a cause, and no sign of a lost peer.
_LOST_A_PEER = re.compile(
    r"^Dist\w+Error|/gloo/|NCCL (error|communicator)"
    r"|^(RuntimeError|(?!\w+: ))(?!.*DataLoader).*"
    r"(Connection (closed|reset)|Timed out|Broken pipe|remote process exited)",
    re.IGNORECASE,
)
_INTERRUPTED = re.compile(r"KeyboardInterrupt|SignalException|SystemExit: (130|143)$")


class State(enum.Enum):
    RUNNING = enum.auto()
    FINISHED = enum.auto()
    RAISED = enum.auto()
    LOST_A_PEER = enum.auto()
    SIGNALLED = enum.auto()  # by SIGTERM or Ctrl-C, as a launcher ends the survivors
    VANISHED = enum.auto()


@dataclass
class Fate:
    state: State
    progress: tuple[int, int]  # steps done and begun, over all of the process's models
    error: str | None = None
    is_waiting: bool = False  # in a collective
    still_s: float = 0.0
    is_hung: bool = False  # for longer than its recorder's `hang_after`
    is_overdue: bool = False  # and by so much that the other ranks' watchdogs have spoken too
    is_busy: bool = False  # with batches or collectives, though without progress
    moved_s: float = 0.0  # when it was last seen to move, since recording began
    phase: str | None = None
    where: list[Frame] = field(default_factory=list)

    @property
    def is_between_steps(self) -> bool:
        return self.progress[0] == self.progress[1]


def lost_a_peer(error: str) -> bool:
    return _LOST_A_PEER.search(error[:2000]) is not None


def was_interrupted(error: str) -> bool:
    return _INTERRUPTED.match(error) is not None


def error_of(records: RankRecords) -> str | None:
    texts = (context_of(r).exception or r.raw("error") for r in reversed(records.distinct))
    return next(filter(None, texts), "DDP logged an error" if records.latest.has_error else None)


def progress_of(records: RankRecords) -> tuple[int, int]:
    """The steps done and begun. A step's row or sample is written as the next one begins."""
    if (history := records.history) is None:
        done = records.latest.iteration or 0
        return done, done + 1
    if history.end is not None:
        return history.end.done, history.end.begun
    done = int(history.counts[-1, 0]) if len(history.counts) else 0
    noted = [(note.done, note.begun) for note in history.notes[-1:]]
    return max([(done, done + (done > 0)), *noted])


def _state(error: str | None, history: History | None) -> State:
    if error is not None:
        if was_interrupted(error):
            return State.SIGNALLED
        return State.LOST_A_PEER if lost_a_peer(error) else State.RAISED
    if history is None:
        return State.VANISHED
    if history.end is not None:
        return State.FINISHED
    if history.is_running:
        return State.RUNNING
    return State.SIGNALLED if history.was_signalled else State.VANISHED


def _fate(models: list[RankRecords], began_ns: int) -> Fate:
    def recency(records: RankRecords) -> tuple[bool, int]:
        if (history := records.history) is None:
            return error_of(records) is not None, 0
        return history.end is None, history.started_ns + history.last_ms * 10**6

    current = max(models, key=recency)
    history = current.history
    error = history.exception if history else error_of(current)
    done, begun = map(sum, zip(*map(progress_of, models), strict=True))
    fate = Fate(_state(error, history), (done, begun), error)
    if history is None:
        fate.is_waiting = fate.state is State.LOST_A_PEER
        return fate
    note = next(reversed(history.notes), None)
    moved_ms = history.last_ms
    if note is not None and note.still_s and (note.done, note.begun) == progress_of(current):
        fate.still_s, fate.phase, fate.where = note.still_s, note.phase, note.where
        fate.is_hung = note.still_s >= (history.hang_after_s or 0)
        fate.is_overdue = note.still_s >= (history.hang_after_s or 0) + CONFIRMATION_SECONDS
        fate.is_busy = note.is_busy
        moved_ms = note.at_ms - round(note.still_s * 1000)
    fate.moved_s = (history.started_ns - began_ns) / 1e9 + moved_ms / 1e3
    fate.is_waiting = fate.phase == "wait" or fate.state is State.LOST_A_PEER
    if history.end is not None:
        fate.where = history.end.where
    elif (stack := history.signal_stack) is not None:
        if history.was_frozen or not fate.where:  # the main thread may not be the one that trains
            fate.where = telling_frames(stack)
        fate.is_waiting |= any(frame.file.endswith("/distributed_c10d.py") for frame in stack)
        if history.was_frozen:
            fate.is_hung, fate.is_overdue, fate.is_waiting = True, True, False
            fate.is_busy = False
            fate.still_s = max(fate.still_s, history.hang_after_s or 0)
    if fate.state is State.FINISHED:
        fate.is_waiting = fate.is_hung = False
    return fate


def fates_of(jobs: Sequence[Job]) -> dict[int, Fate]:
    """`jobs` are the models of one group of processes."""
    fates = {}
    for rank in sorted({rank for job in jobs for rank in job.ranks}):
        models = [job.ranks[rank] for job in jobs if rank in job.ranks]
        fates[rank] = _fate(models, context_of(models[0].first).started_ns)
    return fates
