"""What is read besides snapshots: a rank's steps, stack samples, collectives and end."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchshim.ddp.recording.stacks import Frame


class Site(NamedTuple):
    """A place where time was spent or a collective was called.

    `role` classifies time in the phase "other". It is "training" for a loss, clipping, compiled
    code or a method of the model. For a function that the training loop calls, it is "value" if the
    loop uses the result and "effect" if it does not. It is None for the loop's own line.
    """

    phase: str
    where: tuple[Frame, ...]
    role: str | None = None
    is_in_framework: bool = False  # the training loop is a framework's, not the user's
    is_after_loop: bool = False
    # It waits for a torch DataLoader whose dataset torchshim could read natively.
    could_be_native: bool = False


class Channel(NamedTuple):
    """A process group, or the messages from one of its ranks to another. Ranks are global."""

    group: str
    ranks: tuple[int, ...] | None  # None for all
    is_route: bool  # then `ranks` are the source, or -1 for any, and the destination


class Call(NamedTuple):
    """One call of a collective. A size or a root of -1 must not be compared."""

    channel: Channel
    position: int
    operation: str
    size: int
    root: int
    site: Site


@dataclass(eq=False)
class Process:
    """What the recordings of one process share, since format 3."""

    launch: str | None  # equal for the processes of one `torchshim record`
    rendezvous: str | None
    has_joined: bool = False  # it has agreed on a run id with the other ranks
    sites: dict[int, Site] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)  # the latest ones, in order


class Samples(NamedTuple):
    """Arrays with an entry for each sample of the stack."""

    steps: Any
    sites: Any
    ms: Any


class Unsynced(NamedTuple):
    """The first optimizer step on gradients that were not reduced."""

    cause: str
    step: int
    where: list[Frame]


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
    is_busy: bool  # it fetches batches or calls collectives, but begins no step
    work: str | None = None  # "compiling" or "working", if seen since progress stopped
    quiet_s: float = 0  # since that work was last seen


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
    is_computing: bool = False  # its main thread was running on a core when it was read
    may_be_cut: bool = False  # the process may have gone on after its last line
    process: Process | None = None
    kind: str = "ddp"  # or "replicate", "plain", or "setup" for a process that has no model yet

    counts: Any = None  # rows of step, iteration, forwards and optimizer_steps
    times_ms: Any = None  # rows as in STEP_TIMES
    details: Any = None  # an array for each of STEP_DETAILS that is not always zero
    samples: Samples | None = None
    unsynced: Unsynced | None = None
    iterations: tuple[int, int] = (0, 0)  # of its first and last snapshot
    first_step_ms: int = 0
    last_step_ms: int = 0

    notes: list[Note] = field(default_factory=list)
    end: Note | None = None
    exception: str | None = None
    is_own_error: bool = False  # it was not raised by a collective
    preempted_by: str | None = None  # a signal that the script handled shortly before it ended
    is_status_unseen: bool = False
    signal_stack: list[Frame] | None = None
    was_frozen: bool = False  # a call held the GIL for too long
    was_signalled: bool = False

    @property
    def last_ms(self) -> int:
        latest = [note.at_ms for note in (*self.notes[-1:], self.end) if note]
        return max([self.last_step_ms, *latest])

    @property
    def cpu_wait_share(self) -> float:
        """The share of the time in which the training thread was ready to run but had no core."""
        note = self.end or next(reversed(self.notes), None)
        return min(1, note.cpu_wait_ms / note.at_ms) if note and note.at_ms > 0 else 0

    def __eq__(self, other: object) -> bool:
        """Two readings of one recording are equal, so that its snapshots are."""
        return isinstance(other, History) and self.started_ns == other.started_ns

    def __hash__(self) -> int:
        return hash(self.started_ns)
