"""Timings from DDP's maps alone: dumps, logs, and recorder files of format 1.

On a GPU the durations come from the device and the timestamps from the host, which runs ahead. So
timestamps are only subtracted from one forward's start to another's, which is right on any device.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from torchshim.ddp.diagnosing.jobs import Job, RankRecords
from torchshim.ddp.diagnosing.matrices import Matrix, blank, fastest, highest, median
from torchshim.ddp.diagnosing.timings import Timings
from torchshim.ddp.recording.record_format import DURATION_KEYS, TIMING_KEYS
from torchshim.ddp.snapshot import Snapshot, context_of

_STEP, _START, _FORWARD, _BACKWARD, _COMM, _OVERLAP = range(len(TIMING_KEYS))
_NEEDS_A_WITNESS_FROM_STEP = 6


def _averages(step: int, record: Snapshot) -> list[int]:
    return [step, 0, *(record.raw(f"avg_{key}") or 0 for key in DURATION_KEYS)]


def _from_averages(records: list[Snapshot]) -> Matrix:
    """A text log has running means. If none is missing, each sample can be recovered from them."""
    means = {record.iteration or 0: record for record in records}
    table = np.array([_averages(*entry) for entry in means.items()], np.float64)
    if list(means)[:2] == [1, 2]:
        totals = table[:, _FORWARD:] * np.arange(1, len(means) + 1)[:, None]
        table[:, _FORWARD:] = np.diff(totals, axis=0, prepend=0).clip(0)
    return table.reshape(-1, len(TIMING_KEYS)).clip(0, 2**62).astype(np.int64)


def _samples(records: RankRecords) -> Matrix:
    """Rows of `TIMING_KEYS`, one for each step, in order."""
    table = np.frombuffer(records.samples, np.int64).reshape(-1, len(TIMING_KEYS))
    # An unfinished step lacks some timings, and an error or a changed graph renumbers old ones.
    table = table[(table[:, _FORWARD:_OVERLAP] > 0).all(axis=1)]
    table = table[(np.diff(table[:, _START], prepend=0) != 0) | (table[:, _START] == 0)]
    if not len(table):
        table = _from_averages(records.averaged)
    elif (
        len(table) < 3
        and records.latest.avg_comm_time
        and (last := int(table[:, _STEP].max())) >= _NEEDS_A_WITNESS_FROM_STEP
    ):
        table = np.vstack([table, _averages(last + 1, records.latest)])
    _, latest = np.unique(table[::-1, _STEP], return_index=True)
    in_order: Matrix = table[::-1][latest]
    return in_order


def _wait_ns(table: Matrix) -> Matrix:
    found: Matrix = (table[:, _COMM] - table[:, _OVERLAP].clip(0)).clip(0)
    return found


def _between_ms(table: Matrix) -> Matrix:
    """The time before each sample in which DDP timed nothing. For sparse samples, a mean step."""
    starts = np.where(table[:, _START] > 0, table[:, _START] - table[0, _START], np.nan)
    span = table[:, _FORWARD] + table[:, _BACKWARD].astype(np.float64) + _wait_ns(table)
    # Measure from one step's end to the next: the ranks end together, however late one of them
    # started.
    period = np.diff(starts + span) / np.diff(table[:, _STEP])
    between = np.where(np.diff(starts) > 0, period - span[1:], np.nan)
    between_ms: Matrix = np.append(np.nan, between) / 1e6
    return between_ms


def _waits_in_tree(rank: int, late: int) -> bool:
    """gloo broadcasts down a binomial tree, where a late rank holds up its parent and subtree."""
    level = 1 << late.bit_length()
    return rank % level == late or rank == late - level // 2


def _waiting_for_buffers(job: Job, ranks: list[int], forward: Matrix, start: Matrix) -> Matrix:
    """With buffers, such as batch norm's, a rank waits for late ones inside `forward`."""
    first = next(iter(job.latest.values()))
    known = context_of(first).syncs_buffers
    if known is False or (first.broadcast_buffers is False and not first.has_sync_bn):
        return forward * 0
    lead = highest(start) - start
    waiting: Matrix = np.minimum(lead, forward - fastest(forward)).clip(0)
    if known is None:
        lateness = median(start - fastest(start), axis=1)
        is_late = lateness > np.fmax.reduce(lateness) / 2
        inflated = np.nansum(waiting, axis=1) > np.nansum(lead, axis=1) / 2
        if 2 * inflated[~is_late].sum() < (~is_late).sum():
            late = np.array(ranks)[is_late].tolist()
            may_wait = [any(_waits_in_tree(rank, other) for other in late) for rank in ranks]
            waiting *= np.array(may_wait)[:, None]
    return waiting


def _spread_over_unsampled(phases: dict[str, Matrix], surplus: Matrix) -> None:
    """Shortens samples that exceed the mean of the steps that they stand for by `surplus`.

    A checkpoint and a sample often fall on the same round step. Delays are shortened first.
    """
    columns = np.flatnonzero(surplus)
    left = surplus[columns]
    for names in (("other", "wait"), ("forward", "backward")):
        total = sum(phases[name][:, columns] for name in names)
        removed = np.minimum(left, total)
        for name in names:
            phases[name][:, columns] *= 1 - removed / np.maximum(total, 1e-9)
        left = left - removed


def _other_models_ms(table: Matrix, others: list[Matrix]) -> tuple[Matrix, Matrix, Matrix]:
    """The time that the process's other models took, for each of this model's samples.

    Returns their waiting and their computing since the previous sample, and their forward time
    inside this model's backward pass, as when one model feeds another.
    """
    waits, computes, inside = (np.zeros(len(table)) for _ in range(3))
    ends = table[:, _START] + table[:, _FORWARD] + table[:, _BACKWARD]
    for other in others:
        before = np.searchsorted(table[:, _START], other[:, _START]) - 1
        is_inside = (before >= 0) & (other[:, _START] < ends[before])
        np.add.at(inside, before[is_inside], other[is_inside, _FORWARD])
        after = before + 1
        is_between = ~is_inside & (after < len(table)) & (before >= 0)
        after, between = after[is_between], other[is_between]
        np.add.at(waits, after, _wait_ns(between))
        np.add.at(computes, after, between[:, _FORWARD] + between[:, _BACKWARD])
    return waits / 1e6, computes / 1e6, inside / 1e6


def timings_from_maps(job: Job, siblings: Sequence[Job]) -> Timings:
    """`siblings` are the other jobs of the same processes."""
    counted = {rank: _samples(records)[:, _STEP].copy() for rank, records in job.ranks.items()}
    ranks = [rank for rank, steps in counted.items() if len(steps)]
    steps = np.unique(np.concatenate([np.zeros(0, np.int64), *counted.values()]))
    del counted
    forward, backward, wait, between = (blank(len(ranks), len(steps)) for _ in range(4))
    for row, rank in enumerate(ranks):
        table = _samples(job.ranks[rank])
        columns = np.searchsorted(steps, table[:, _STEP])
        forward[row, columns], backward[row, columns] = table[:, _FORWARD:_COMM].T / 1e6
        wait[row, columns], between[row, columns] = _wait_ns(table) / 1e6, _between_ms(table)
    phases = {"forward": forward, "backward": backward, "wait": wait}
    weights = np.diff(steps, prepend=steps[:1] - 1).astype(np.float64)
    if not ranks:
        return Timings(ranks, steps, phases, weights)

    # All ranks leave the all-reduce together, so the one with the shortest span started last.
    span = forward + backward + wait
    lateness = highest(span) - span
    is_known = (np.isnan(between) == np.isnan(span)).all(axis=0)
    is_exact = is_known & (weights == 1)
    shared = np.nan_to_num(median(between - lateness))
    other = phases["other"] = np.where(is_exact, between.clip(0), lateness + shared.clip(0))
    del span, lateness, between

    waiting = _waiting_for_buffers(job, ranks, forward, other)
    forward -= waiting
    wait += waiting
    _spread_over_unsampled(phases, np.where(is_exact, 0, -shared).clip(0))
    if siblings:
        phases["others_forward"] = elsewhere = forward * 0
        for row, rank in enumerate(ranks):
            table = _samples(job.ranks[rank])
            others = [_samples(s.ranks[rank]) for s in siblings if rank in s.ranks]
            columns = np.searchsorted(steps, table[:, _STEP])
            waits, computes, inside = _other_models_ms(table, others)
            # The other models' backward passes may overlap this one's, so cap the times to avoid
            # counting them twice.
            computes = np.minimum(computes, other[row, columns])
            waits = np.minimum(waits, other[row, columns] - computes)
            inside = np.minimum(inside, backward[row, columns])
            other[row, columns] -= computes + waits
            backward[row, columns] -= inside
            wait[row, columns] += waits
            elsewhere[row, columns] = computes + inside
    knows_wall_clock = bool(2 * is_known.sum() >= len(steps) - 1 > 0)
    return Timings(ranks, steps, phases, weights, knows_wall_clock=knows_wall_clock)
