"""What became of each rank's process, as far as its records show."""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from torchshim.ddp.diagnosing.jobs import Job, RankRecords
from torchshim.ddp.reading.history import History
from torchshim.ddp.recording.record_format import CONFIRMATION_SECONDS
from torchshim.ddp.recording.stacks import Frame, telling_frames
from torchshim.ddp.snapshot import context_of

# A timeout or a lost connection in a DataLoader is the rank's own fault, so it must not match.
_LOST_A_PEER = re.compile(
    r"^Dist\w+Error|/gloo/|NCCL (error|communicator)"
    r"|^(RuntimeError|(?!\w+: ))(?!.*DataLoader).*"
    r"(Connection (closed|reset)|Timed out|Broken pipe|remote process exited)",
    re.IGNORECASE,
)
_NAMES_THE_BACKEND = re.compile(r"^Dist\w+Error|/gloo/|NCCL")
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemory|bad_alloc|allocate memory", re.IGNORECASE)
# The most steps that one rank can be ahead of another, since they synchronize in every step.
_LARGEST_LEAD = 3
_INTERRUPTED = re.compile(r"KeyboardInterrupt|SignalException|SystemExit: (130|143)$")


class State(enum.Enum):
    RUNNING = enum.auto()
    FINISHED = enum.auto()
    RAISED = enum.auto()
    LOST_A_PEER = enum.auto()
    SIGNALLED = enum.auto()  # by SIGTERM or Ctrl-C, as a launcher ends the survivors
    VANISHED = enum.auto()
    UNSEEN = enum.auto()  # its records stop, and nothing shows whether its process did


@dataclass
class Fate:
    state: State
    progress: tuple[int, int]  # steps done and begun, over all of the process's models
    error: str | None = None
    is_waiting: bool = False  # in a collective
    still_s: float = 0.0  # how long it has shown no sign of work
    work: str | None = None  # as in `Note`, if that still goes on
    work_s: float = 0.0
    is_hung: bool = False  # `still_s` has reached its recorder's `hang_after`
    is_overdue: bool = False  # hung for so long that any other hung rank has been noted too
    is_busy: bool = False  # it fetches batches or calls collectives, but begins no step
    moved_s: float = 0.0  # when it was last seen to move, since recording began
    phase: str | None = None
    where: list[Frame] = field(default_factory=list)

    @property
    def is_between_steps(self) -> bool:
        return self.progress[0] == self.progress[1]


def lost_a_peer(error: str, history: History | None) -> bool:
    """Running out of memory in NCCL, or losing a connection to storage, is a rank's own fault."""
    text = error[:2000]
    if history is not None and history.is_own_error and not _NAMES_THE_BACKEND.search(text):
        return False
    return _LOST_A_PEER.search(text) is not None and _OUT_OF_MEMORY.search(text) is None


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
        return State.LOST_A_PEER if lost_a_peer(error, history) else State.RAISED
    if history is None:
        return State.VANISHED
    if history.end is not None:
        return State.SIGNALLED if history.preempted_by else State.FINISHED
    if history.is_running:
        return State.RUNNING
    if history.was_signalled:
        return State.SIGNALLED
    return State.UNSEEN if history.may_be_cut else State.VANISHED


def current_of(models: Sequence[RankRecords]) -> RankRecords:
    """Of the records of one process's models, those that show what it did last."""

    def recency(records: RankRecords) -> tuple[bool, int]:
        if (history := records.history) is None:
            return error_of(records) is not None, 0
        return history.end is None, history.started_ns + history.last_ms * 10**6

    return max(models, key=recency)


def _fate(models: list[RankRecords], began_ns: int) -> Fate:
    current = current_of(models)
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
        hang_after_s = history.hang_after_s or 0
        fate.still_s = note.quiet_s if note.work else note.still_s
        fate.phase, fate.where, fate.is_busy = note.phase, note.where, note.is_busy
        fate.is_hung = fate.still_s >= hang_after_s
        fate.is_overdue = fate.still_s >= hang_after_s + CONFIRMATION_SECONDS
        if not fate.is_hung and fate.still_s < note.still_s / 2:
            fate.work, fate.work_s = note.work, note.still_s
        moved_ms = note.at_ms - round(fate.still_s * 1000)
    fate.moved_s = (history.started_ns - began_ns) / 1e9 + moved_ms / 1e3
    fate.is_waiting = fate.phase == "wait" or fate.state is State.LOST_A_PEER
    if history.end is not None:
        fate.where = history.end.where or (fate.where if history.preempted_by else [])
    elif (stack := history.signal_stack) is not None:
        if history.was_frozen or not fate.where:  # the main thread may not be the one that trains
            fate.where = telling_frames(stack)
        fate.is_waiting |= any(frame.file.endswith("/distributed_c10d.py") for frame in stack)
        if history.was_frozen and history.is_computing:
            fate.work, fate.work_s = "working", max(fate.work_s, history.hang_after_s or 0)
            fate.is_hung = fate.is_overdue = fate.is_waiting = False
            fate.still_s, fate.moved_s = 0, math.inf
        elif history.was_frozen:
            fate.work = None
            fate.is_hung, fate.is_overdue, fate.is_waiting = True, True, False
            fate.is_busy = False
            fate.still_s = max(fate.still_s, history.hang_after_s or 0)
    if fate.state is State.FINISHED:
        fate.is_waiting = fate.is_hung = False
    return fate


def records_by_rank(jobs: Sequence[Job]) -> dict[int, list[RankRecords]]:
    ranks = sorted({rank for job in jobs for rank in job.ranks})
    return {rank: [job.ranks[rank] for job in jobs if rank in job.ranks] for rank in ranks}


def fates_of(jobs: Sequence[Job], ahead: Collection[int]) -> dict[int, Fate]:
    """`jobs` are the models of one group of processes.

    The ranks that are `ahead` have called a collective that another has not. With NCCL the call
    returns, and such a rank waits wherever it next needs a result, as in `.item()`.
    """
    records = records_by_rank(jobs)
    fates = {r: _fate(own, context_of(own[0].first).started_ns) for r, own in records.items()}
    front = max(fate.progress[0] for fate in fates.values())
    for rank, fate in list(fates.items()):
        history = current_of(records[rank]).history
        if history and history.may_be_cut and not fate.still_s:
            if fate.progress[0] < front - _LARGEST_LEAD:
                del fates[rank]  # its records were cut: it must have trained on with the others
        elif rank in ahead and fate.still_s and not fate.work and fate.state is not State.FINISHED:
            fate.is_waiting = True
    ends = {State.RAISED, State.LOST_A_PEER, State.SIGNALLED, State.VANISHED}
    if any(fate.state in ends for fate in fates.values()):
        for fate in fates.values():
            fate.state = State.VANISHED if fate.state is State.UNSEEN else fate.state
    return fates
