"""The processes that train some models together, and what became of them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from torchshim.ddp.diagnosing.analyses.collective_order import CollectiveOrder, Mismatch
from torchshim.ddp.diagnosing.analyses.culprits import Fates, find_culprits, least_advanced
from torchshim.ddp.diagnosing.analyses.fates import State, current_of, fates_of, records_by_rank
from torchshim.ddp.diagnosing.from_maps import timings_from_maps
from torchshim.ddp.diagnosing.from_timeline import timings_from_timeline
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.timings import Timings

PATIENCE_SECONDS = 5.0
"""A job that was ended while its ranks had waited this long, or three steps, was stuck."""


class Stop(NamedTuple):
    culprits: Fates  # empty if the records do not show which rank is at fault
    # Whether a watchdog ran; if not, a rank that the launcher ended looks like one that died.
    is_watched: bool


class Group:
    """Processes that train `jobs` together. Ranks are numbered within the models' process group."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.timings: dict[Job, Timings] = {
            job: timings_from_timeline(job)
            or timings_from_maps(job, list(filter(job.runs_beside, jobs)))
            for job in jobs
        }
        newest = max(jobs, key=lambda job: job.span_ns[1])
        self.current = next(job for job in jobs if job is newest or job.runs_beside(newest))
        """The job with which the processes' end is reported."""
        self.records = records_by_rank(jobs)
        self.histories = {rank: current_of(own).history for rank, own in self.records.items()}
        self._global_ranks = {
            rank: rank if not history or history.global_rank is None else history.global_rank
            for rank, history in self.histories.items()
        }
        self._local_ranks = {number: rank for rank, number in self._global_ranks.items()}
        self._order = CollectiveOrder(
            {
                self._global_ranks[rank]: history.process.calls
                for rank, history in self.histories.items()
                if history and history.process and (history.process.calls or not history.may_be_cut)
            },
            runs_ahead=any(h and h.device != "cpu" for h in self.histories.values()),
        )
        self.fates = fates_of(jobs, self.local(self._order.unanswered))

    def local(self, global_ranks: Iterable[int]) -> list[int]:
        return sorted(self._local_ranks[rank] for rank in global_ranks)

    @functools.cached_property
    def stop(self) -> Stop | None:
        """None unless some rank has stopped the others, or they all wait for each other."""
        job, fates = self.current, self.fates
        if not job.histories and all(f.state is not State.LOST_A_PEER for f in fates.values()):
            return None
        steps = self.timings[job].steady.step_ms
        patience_s = max(PATIENCE_SECONDS, 3 * float(np.median(steps)) / 1000 if len(steps) else 0)
        may_be_uneven = any(record.join_uneven_inputs for record in job.latest.values())
        culprits, is_stopped = find_culprits(fates, patience_s, may_be_uneven)
        is_watched = any(history.hang_after_s for history in job.histories)
        if not is_watched and all(fate.state is State.VANISHED for fate in culprits.values()):
            culprits = least_advanced(culprits or fates)
            culprits = culprits if len(culprits) == 1 and len(fates) > 1 else {}
        return Stop(culprits, is_watched) if is_stopped else None

    @functools.cached_property
    def mismatch(self) -> Mismatch | None:
        """By global rank. None for a job that goes on, where a difference would be spurious."""
        ends = State.RAISED, State.VANISHED, State.UNSEEN
        if self.stop is None and not any(fate.state in ends for fate in self.fates.values()):
            return None
        fates = {self._global_ranks[rank]: fate for rank, fate in self.fates.items()}
        is_whole = len(self._local_ranks) == self.current.world_size
        return self._order.mismatch(fates, len(fates) + (not is_whole))

    def status_of(self, job: Job) -> str:
        histories = [records.history for records in job.ranks.values()]
        if None in histories:
            return "unknown"
        if all(h and h.end and not h.exception and not h.preempted_by for h in histories):
            is_unseen = any(h and h.is_status_unseen for h in histories)
            return "unknown" if is_unseen else "finished"
        states = {fate.state for fate in self.fates.values()}
        if self.stop is not None or self.mismatch is not None:
            return "stopped"
        if State.RUNNING in states:
            return "running"
        return "unknown" if states <= {State.UNSEEN, State.FINISHED} else "stopped"
