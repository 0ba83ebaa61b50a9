"""One job as the rules see it: its records, and each analysis made once."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from torchshim.ddp.diagnosing.analyses.drift import STRETCHES, Drift, drift_of
from torchshim.ddp.diagnosing.analyses.epoch_starts import EpochStarts, epoch_starts
from torchshim.ddp.diagnosing.analyses.input_times import InputTimes, input_times
from torchshim.ddp.diagnosing.analyses.memory import Growth, memory_growths
from torchshim.ddp.diagnosing.analyses.rotation import Rotation, rotation_of
from torchshim.ddp.diagnosing.analyses.stalls import LongSteps, Stalls, long_steps, stalls_of
from torchshim.ddp.diagnosing.group import Group
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.timings import Timings

_MOST_WORKERS = 32


@dataclass(eq=False)
class Case:
    """A job with its cached analyses, and views of its steps for the rules to use.

    Each of `steady`, `running`, `usual` and `before_drift` is the view before it, minus what one
    analysis explains. That keeps one fault from causing several findings.
    """

    job: Job
    group: Group
    baseline: Case | None = None
    tolerance: float = 0

    @property
    def timings(self) -> Timings:
        return self.group.timings[self.job]

    @property
    def steady(self) -> Timings:
        return self.timings.steady

    @property
    def has_step_time(self) -> bool:
        steady = self.steady
        return bool(steady.knows_wall_clock and len(steady.steps) and steady.mean_step_ms > 0)

    @property
    def tells_of_the_end(self) -> bool:
        """Whether to report the processes' end with this job. Only one of their models does."""
        return self.job is self.group.current

    @cached_property
    def epoch_starts(self) -> EpochStarts | None:
        return epoch_starts(self.job, self.steady) if len(self.steady.steps) > 1 else None

    @cached_property
    def running(self) -> Timings:
        """The steps after the warm-up, without the waits at the start of each epoch."""
        return self.epoch_starts.left_out_of(self.steady) if self.epoch_starts else self.steady

    @cached_property
    def long_steps(self) -> LongSteps:
        return long_steps(self.job, self.running)

    @cached_property
    def stalls(self) -> Stalls | None:
        timings = self.running
        stalls = stalls_of(self.job, timings, self.long_steps) if len(timings.steps) > 1 else None
        if stalls and stalls.times * _MOST_WORKERS > len(timings.steps):
            # A starved loader with N workers gives N batches at once, and then none for a while.
            times = input_times(self.job, timings.at(~self.long_steps.is_evaluation))
            if times and times.is_bound and times.data_ms > stalls.lost_ms / len(timings.steps) / 2:
                return None
        return stalls

    @cached_property
    def usual(self) -> Timings | None:
        """The steps without a stall or an evaluation on all ranks. None if there are too few."""
        if len(self.running.steps) < 2:
            return None
        is_special = self.long_steps.is_evaluation | (self.stalls.steps if self.stalls else False)
        return self.running.at(~is_special) if (~is_special).sum() > 1 else None

    @cached_property
    def drift(self) -> Drift | None:
        return drift_of(self.usual) if self.usual else None

    @cached_property
    def rotation(self) -> Rotation | None:
        return rotation_of(self.job, self.usual) if self.usual else None

    @cached_property
    def before_drift(self) -> Timings | None:
        if self.usual is None or self.drift is None:
            return self.usual
        return self.usual.at(slice(len(self.usual.steps) // STRETCHES))

    @cached_property
    def input_times(self) -> InputTimes | None:
        return input_times(self.job, self.before_drift) if self.before_drift else None

    @cached_property
    def memory_growths(self) -> dict[int, Growth]:
        return memory_growths(self.job, self.steady)
