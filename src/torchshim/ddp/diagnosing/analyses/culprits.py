"""Finds the ranks that stopped a job, as opposed to those that were left waiting for them."""

from __future__ import annotations

from collections.abc import Callable

from torchshim.ddp.diagnosing.analyses.fates import Fate, State

Fates = dict[int, Fate]


def those(fates: Fates, condition: Callable[[Fate], object]) -> Fates:
    return {rank: fate for rank, fate in fates.items() if condition(fate)}


def least_advanced(fates: Fates) -> Fates:
    """The ranks with the least progress. On a GPU the others run ahead instead of waiting."""
    least = min((fate.progress for fate in fates.values()), default=None)
    return those(fates, lambda fate: fate.progress == least)


def find_culprits(fates: Fates, patience_s: float, may_be_uneven: bool) -> tuple[Fates, bool]:
    """Returns the culprits, and whether the job has stopped, which it may have with no culprit."""

    any_overdue = any(fate.is_overdue for fate in fates.values())

    def is_stuck(fate: Fate) -> bool:
        has_ended = fate.state not in (State.RUNNING, State.UNSEEN, State.FINISHED)
        is_hung = fate.is_hung and (has_ended or any_overdue)
        return is_hung or (has_ended and fate.still_s >= patience_s)

    front = max(fate.progress[1] for fate in fates.values())
    unfinished = those(fates, lambda f: f.state is not State.FINISHED)
    lost = those(fates, lambda f: f.state is State.LOST_A_PEER)
    waiters = lost | those(fates, lambda f: f.is_waiting and not f.is_busy and is_stuck(f))

    if raised := those(fates, lambda f: f.state is State.RAISED):
        went_on = those(unfinished, lambda f: f.state is not State.RAISED)
        is_behind = any(fate.progress[1] < front for fate in raised.values())
        return (raised, True) if went_on or is_behind else ({}, False)

    ahead = those(unfinished, lambda f: f.progress[1] == front)
    if not may_be_uneven and any(
        is_stuck(f) or f.state in (State.LOST_A_PEER, State.VANISHED) for f in ahead.values()
    ):
        behind = those(fates, lambda f: f.progress[1] < front and f.is_between_steps)
        if left := those(behind, lambda f: f.state is State.FINISHED or f.is_waiting):
            # Either these ranks left early or the others skipped a collective. Blame the minority.
            is_majority = len(left) > len(fates) / 2 and all(f.is_waiting for f in left.values())
            return ahead if is_majority else left, True

    vanished = those(fates, lambda f: f.state is State.VANISHED)
    # When a whole job is killed, some ranks last a moment longer.
    going_on = those(fates, lambda f: f.state is State.RUNNING and not f.still_s)
    outlived = len(vanished) + len(going_on) < len(fates)
    if outlived and (died := those(vanished, lambda f: not f.is_waiting)):
        return least_advanced(died), True

    elsewhere = those(unfinished, lambda f: not f.is_waiting)
    if stuck := those(elsewhere, lambda f: is_stuck(f) and (waiters or not f.is_busy)):
        return least_advanced(stuck), True
    if not waiters:
        return vanished if outlived else {}, bool(vanished) and outlived
    # A rank that is busy, say with evaluation, while the others wait is slow and not stuck.
    waited_until = min(fate.moved_s + fate.still_s / 4 for fate in waiters.values())
    gave_up = lost or (outlived and not vanished.keys().isdisjoint(waiters))
    silent = those(elsewhere, lambda f: gave_up or (f.moved_s <= waited_until and not f.work))
    if elsewhere and not silent:
        return {}, False
    suspects = least_advanced(silent) or (vanished if outlived else {})
    if len(suspects) > 1 and all(f.state is State.SIGNALLED for f in suspects.values()):
        return {}, False  # the whole job was ended, and one rank noticed first
    return suspects or those(fates, lambda f: f.state is State.FINISHED), True
