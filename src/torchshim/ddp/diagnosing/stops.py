"""Which rank stopped a job, as opposed to those that were left waiting for it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from torchshim._text import one_line
from torchshim.ddp.diagnosing.fates import (
    Fate,
    State,
    error_of,
    lost_a_peer,
    progress_of,
    was_interrupted,
)
from torchshim.ddp.diagnosing.findings import Cause, name_ranks, who_does
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.recording.stacks import described

Fates = dict[int, Fate]

# A job that was ended while its ranks had waited this long, or three steps, was stuck.
_PATIENCE_SECONDS = 5.0
_PHASES = {
    "data": "waiting for a batch",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer",
    "evaluation": "in evaluation",
}


def _those(fates: Fates, condition: Callable[[Fate], object]) -> Fates:
    return {rank: fate for rank, fate in fates.items() if condition(fate)}


def _least_advanced(fates: Fates) -> Fates:
    """On a GPU the others run ahead, and do not visibly wait."""
    least = min((fate.progress for fate in fates.values()), default=None)
    return _those(fates, lambda fate: fate.progress == least)


def _culprits(fates: Fates, patience_s: float, may_be_uneven: bool) -> tuple[Fates, bool]:
    """Also says whether anybody was let down, which holds even if no culprit shows."""

    any_overdue = any(fate.is_overdue for fate in fates.values())

    def is_stuck(fate: Fate) -> bool:
        has_ended = fate.state not in (State.RUNNING, State.FINISHED)
        is_hung = fate.is_hung and (has_ended or any_overdue)
        return is_hung or (has_ended and fate.still_s >= patience_s)

    front = max(fate.progress[1] for fate in fates.values())
    unfinished = _those(fates, lambda f: f.state is not State.FINISHED)
    lost = _those(fates, lambda f: f.state is State.LOST_A_PEER)
    waiters = lost | _those(fates, lambda f: f.is_waiting and is_stuck(f))

    if raised := _those(fates, lambda f: f.state is State.RAISED):
        went_on = _those(unfinished, lambda f: f.state is not State.RAISED)
        is_behind = any(fate.progress[1] < front for fate in raised.values())
        return (raised, True) if went_on or is_behind else ({}, False)

    ahead = _those(unfinished, lambda f: f.progress[1] == front)
    if not may_be_uneven and any(
        is_stuck(f) or f.state in (State.LOST_A_PEER, State.VANISHED) for f in ahead.values()
    ):
        behind = _those(fates, lambda f: f.progress[1] < front and f.is_between_steps)
        if left := _those(behind, lambda f: f.state is State.FINISHED or f.is_waiting):
            return left, True

    vanished = _those(fates, lambda f: f.state is State.VANISHED)
    # When a whole job is killed, some ranks last a moment longer.
    going_on = _those(fates, lambda f: f.state is State.RUNNING and not f.still_s)
    outlived = len(vanished) + len(going_on) < len(fates)
    if outlived and (died := _those(vanished, lambda f: not f.is_waiting)):
        return _least_advanced(died), True

    elsewhere = _those(unfinished, lambda f: not f.is_waiting)
    if stuck := _those(elsewhere, is_stuck):
        has_company = len(unfinished) > len(stuck) or len(stuck) == len(fates)
        return (_least_advanced(stuck), True) if has_company else ({}, False)
    if not waiters:
        return vanished if outlived else {}, bool(vanished) and outlived
    # A rank that is busy, say with evaluation, while the others wait is slow and not stuck.
    waited_until = min(fate.moved_s + fate.still_s / 4 for fate in waiters.values())
    silent = _those(elsewhere, lambda f: lost or f.moved_s <= waited_until)
    if elsewhere and not silent:
        return {}, False
    suspects = _least_advanced(silent) or (vanished if outlived else {})
    if len(suspects) > 1 and all(f.state is State.SIGNALLED for f in suspects.values()):
        return {}, False  # the whole job was ended, and one rank noticed first
    return suspects or _those(fates, lambda f: f.state is State.FINISHED), True


def _first_sentence(error: str) -> str:
    return one_line(re.split(r"(?<=\.) ", error)[0])[:300].rstrip(".")


def _what_happened(fate: Fate, step: str) -> tuple[str, str]:
    """The clause, and the advice."""
    place = f" at {described(fate.where)}" if fate.where else ""
    if fate.state is State.RAISED:
        return f"failed {step}{place} with {_first_sentence(fate.error or '')}", "Fix that first."
    if fate.state is State.FINISHED or (fate.is_waiting and fate.is_between_steps):
        went = f" and went into another collective{place}" if fate.is_waiting else ""
        return f"left the loop {step}{went}", (
            "Give every rank the same number of batches and the same collectives, or train under "
            "model.join()."
        )
    if fate.is_hung or fate.still_s >= _PATIENCE_SECONDS:
        doing = f", {_PHASES[fate.phase]}," if fate.phase in _PHASES else ""
        verb = "has hung" if fate.state is State.RUNNING else "hung"
        advice = "See what that line waits for."
        if fate.is_hung:
            advice += " Every thread's stack is in the rank's files."
        return f"{verb} {step}{doing} for at least {fate.still_s:.0f} s{place}", advice
    if fate.state is State.SIGNALLED:
        return f"was ended by a signal {step}{place}", "Find out what sent it."
    if fate.state is State.RUNNING:
        return f"has been silent {step}", "Its process is stopped or frozen, or its host is down."
    return f"died {step} without a word", (
        "Look for a kill by the system, as when memory runs out, a crash in native code or a lost "
        "host: see the launcher's and the kernel's logs."
    )


def find_stop(job: Job, fates: Fates, step_ms: float) -> Cause | None:
    has_history = bool(job.histories)
    lost = sorted(_those(fates, lambda fate: fate.state is State.LOST_A_PEER))
    if not has_history and not lost:
        return None
    may_be_uneven = any(record.join_uneven_inputs for record in job.latest.values())
    culprits, is_stopped = _culprits(
        fates, max(_PATIENCE_SECONDS, 3 * step_ms / 1000), may_be_uneven
    )
    if not is_stopped:
        return None
    # Without end markers, a survivor that its launcher ended looks like a rank that died.
    if not has_history and not any(fate.error for fate in culprits.values()):
        culprits = _least_advanced(culprits or fates)
        culprits = culprits if len(culprits) == 1 and len(fates) > 1 else {}
    if not culprits:
        return _unexplained(job, fates, lost)

    rank, fate = next(iter(culprits.items()))
    done, begun = progress_of(job.ranks[rank]) if rank in job.ranks else fate.progress
    step = f"in step {begun}" if done < begun else f"after step {done}"
    if done < begun and not fate.still_s and (fate.error is None or not has_history):
        step = f"in or just after step {begun}"
    what, advice = _what_happened(fate, step if begun else "before its first step")
    if not has_history and fate.state is not State.RAISED:
        what = f"hung, died or left the loop near step {begun}"
        advice = "These records cannot show which: `torchshim record` can."
    clause = f"{name_ranks(culprits).capitalize()} {what}"
    if len(culprits) > 1:
        clause = f"{name_ranks(culprits).capitalize()} stopped the job: rank {rank} {what}"
    others = fates.keys() - culprits.keys()
    victims = f" {who_does(others, 'is', 'are')} not to blame." if others else ""
    finding = job.finding(
        "stopped",
        "error",
        culprits,
        f"{clause}.{victims} {advice}",
        last_step=begun,
        where=[str(frame) for frame in fate.where],
        error=fate.error,
        lost_connection=[other for other in lost if other in others],
    )
    return Cause(finding, clause)


def _unexplained(job: Job, fates: Fates, lost: list[int]) -> Cause:
    missing = [rank for rank in range(job.world_size) if rank not in fates]
    step = max(progress_of(records)[1] for records in job.ranks.values())
    places: dict[str, list[int]] = defaultdict(list)
    for rank, fate in fates.items():
        if fate.where:
            places[described(fate.where)].append(rank)
    waits = "".join(
        f" {who_does(ranks, 'waited', 'waited')} at {place}."
        for place, ranks in list(places.items())[:4]
    )
    if missing:
        clause = f"The job stopped near step {step}, waiting for a rank that has no records"
        advice = f"Collect the files of {name_ranks(missing)}."
    elif job.histories:
        clause = f"The job stopped near step {step} with every rank waiting for the others"
        advice = "Check the network, and that all ranks call the same collectives in one order."
    else:
        clause = f"The job stopped near step {step}, and these records do not show through whom"
        advice = "`torchshim record` can show it."
    finding = job.finding(
        "stopped",
        "error",
        missing if len(missing) == 1 else [],
        f"{clause}.{waits} {advice}",
        last_step=step,
        where=list(places),
        error=fates[lost[0]].error if lost else None,
        lost_connection=lost,
    )
    return Cause(finding, clause)


def find_errors(job: Job) -> Iterator[Cause]:
    """A rank's own exception, or its reducer's. Losing a peer is neither, and nor is Ctrl-C."""
    errors = {rank: text for rank, records in job.ranks.items() if (text := error_of(records))}
    followers = [rank for rank, text in errors.items() if lost_a_peer(text)]
    groups: dict[str, list[int]] = defaultdict(list)
    for rank, text in errors.items():
        if rank not in followers and not was_interrupted(text):
            groups[re.sub(r"\d+", "", text)[:100]].append(rank)
    for ranks in groups.values():
        text, records = errors[ranks[0]], job.ranks[ranks[0]]
        step = progress_of(records)[1] if records.history else records.latest.iteration
        clause = (
            f"{name_ranks(ranks).capitalize()} failed near step {step}: {_first_sentence(text)}"
        )
        after = f" Then {name_ranks(followers)} lost the connection." if followers else ""
        message = f"{clause}.{after} Fix that first."
        finding = job.finding(
            "error", "error", ranks, message, error=text, step=step, lost_connection=followers
        )
        yield Cause(finding, clause)


def status_of(job: Job, fates: Fates, is_stopped: bool) -> str:
    histories = [records.history for records in job.ranks.values()]
    if None in histories:
        return "unknown"
    states = {fate.state for fate in fates.values()}
    if all(h and h.end and not h.exception for h in histories):
        return "finished"
    return "running" if not is_stopped and State.RUNNING in states else "stopped"
