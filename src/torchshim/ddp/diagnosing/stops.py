"""The findings and the status of a job that is stuck or has failed."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from torchshim._text import one_line
from torchshim.ddp.diagnosing.culprits import Fates, find_culprits, least_advanced, those
from torchshim.ddp.diagnosing.fates import (
    Fate,
    State,
    error_of,
    lost_a_peer,
    progress_of,
    was_interrupted,
)
from torchshim.ddp.diagnosing.findings import Cause, name_ranks
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.recording.stacks import described

# A job that was ended while its ranks had waited this long, or three steps, was stuck.
_PATIENCE_SECONDS = 5.0
_MAX_PLACES = 4
_EVEN_OUT = (
    "Give every rank the same number of batches and the same collectives, or train under "
    "model.join()."
)
_PHASES = {
    "data": "waiting for a batch",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer",
    "evaluation": "in evaluation",
}


def _first_sentence(error: str) -> str:
    return one_line(re.split(r"(?<=\.) ", error)[0])[:300].rstrip(".")


def _what_happened(fate: Fate, step: str, is_ahead: bool) -> tuple[str, str]:
    """The clause, and the advice."""
    place = f" at {described(fate.where)}" if fate.where else ""
    if fate.state is State.RAISED:
        return f"failed {step}{place} with {_first_sentence(fate.error or '')}", "Fix that first."
    if fate.state is State.FINISHED:
        return f"left the loop {step}", _EVEN_OUT
    if fate.is_waiting and fate.is_between_steps:
        return f"left the loop {step}, or went into a collective of its own,{place}", _EVEN_OUT
    if is_ahead:
        return (
            f"went on alone {step}{place}, with an extra batch or a skipped collective",
            _EVEN_OUT,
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
        "See the launcher's and the kernel's logs: for a kill by the system, as when memory runs "
        "out, a crash in native code, a lost host, or an abort because some rank called another "
        "collective."
    )


def _waiting_places(fates: Fates) -> str:
    places: dict[str, list[int]] = defaultdict(list)
    for rank, fate in fates.items():
        if fate.is_waiting and fate.where:
            places[str(fate.where[0])].append(rank)
    return "".join(
        f" {name_ranks(ranks).capitalize()} waited at {place}."
        for place, ranks in list(places.items())[:_MAX_PLACES]
    )


def _first_extra_forward(job: Job, rank: int, others: Fates) -> int | None:
    histories = [job.ranks[r].history for r in (rank, *others) if r in job.ranks][:2]
    counted = [dict(h.counts[:, [0, 2]].tolist()) for h in histories if h is not None]
    if len(counted) < 2:
        return None
    return next((step for step, n in counted[0].items() if n > counted[1].get(step, n)), None)


def find_stop(job: Job, fates: Fates, step_ms: float) -> Cause | None:
    has_history = bool(job.histories)
    lost = sorted(those(fates, lambda fate: fate.state is State.LOST_A_PEER))
    if not has_history and not lost:
        return None
    may_be_uneven = any(record.join_uneven_inputs for record in job.latest.values())
    culprits, is_stopped = find_culprits(
        fates, max(_PATIENCE_SECONDS, 3 * step_ms / 1000), may_be_uneven
    )
    if not is_stopped:
        return None
    # Without a watchdog, a survivor that its launcher ended looks like a rank that died.
    is_unwatched = not any(history.hang_after_s for history in job.histories)
    if is_unwatched and all(fate.state is State.VANISHED for fate in culprits.values()):
        culprits = least_advanced(culprits or fates)
        culprits = culprits if len(culprits) == 1 and len(fates) > 1 else {}
    if not culprits:
        return _unexplained(job, fates, lost)

    rank, fate = next(iter(culprits.items()))
    done, begun = progress_of(job.ranks[rank]) if rank in job.ranks else fate.progress
    step = f"in step {begun}" if done < begun else f"after step {done}"
    if done < begun and not fate.still_s and (fate.error is None or not has_history):
        step = f"in or just after step {begun}"
    others = {other: fates[other] for other in fates if other not in culprits}
    is_ahead = bool(others) and all(
        f.is_waiting and f.is_between_steps and f.progress[1] < fate.progress[1]
        for f in others.values()
    )
    what, advice = _what_happened(fate, step if begun else "before its first step", is_ahead)
    if advice is _EVEN_OUT and (extra := _first_extra_forward(job, rank, others)):
        advice = (
            f"In step {extra} it ran more forward passes than the others, as if it had skipped a "
            f"backward pass. {advice}"
        )
    if is_unwatched and fate.state not in (State.RAISED, State.FINISHED):
        what = f"hung, died or left the loop near step {begun}"
        advice = "Only a recording with a watchdog can show which."
    clause = f"{name_ranks(culprits).capitalize()} {what}"
    if len(culprits) > 1:
        clause = f"{name_ranks(culprits).capitalize()} stopped the job: rank {rank} {what}"
    finding = job.finding(
        "stopped",
        "error",
        culprits,
        f"{clause}. {advice}{_waiting_places(others)}",
        last_step=begun,
        where=[str(frame) for frame in fate.where],
        error=fate.error,
        lost_connection=[other for other in lost if other in others],
    )
    return Cause(finding, clause)


def _unexplained(job: Job, fates: Fates, lost: list[int]) -> Cause:
    missing = [rank for rank in range(job.world_size) if rank not in fates]
    step = max(progress_of(records)[1] for records in job.ranks.values())
    if missing:
        clause = f"The job stopped near step {step}, waiting for a rank that has no records"
        advice = f"Collect the files of {name_ranks(missing)}."
    elif any(history.hang_after_s for history in job.histories):
        clause = f"The job stopped near step {step} with every rank waiting for the others"
        advice = "Check the network, and that all ranks call the same collectives in one order."
    else:
        clause = f"The job stopped near step {step}, and these records do not show through whom"
        advice = "Only a recording with a watchdog can show it."
    finding = job.finding(
        "stopped",
        "error",
        missing if len(missing) == 1 else [],
        f"{clause}.{_waiting_places(fates)} {advice}",
        last_step=step,
        where=[],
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
