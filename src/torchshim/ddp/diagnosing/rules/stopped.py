"""A rank that hung, died, failed or left the loop while the others went on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from torchshim.ddp.diagnosing.analyses.collective_order import Mismatch
from torchshim.ddp.diagnosing.analyses.culprits import Fates, those
from torchshim.ddp.diagnosing.analyses.fates import Fate, State, progress_of
from torchshim.ddp.diagnosing.analyses.memory import Growth
from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.findings import name_ranks
from torchshim.ddp.diagnosing.group import PATIENCE_SECONDS, Stop
from torchshim.ddp.diagnosing.rules.advice import (
    IN_A_WORKER,
    SAME_BATCHES,
    described_call,
    first_sentence,
    fix_first,
    growth_of,
    place,
    skipped_backward,
)
from torchshim.ddp.diagnosing.rules.rule import Claim, Rule
from torchshim.ddp.recording.stacks import Frame, users_frames

_MAX_PLACES = 4
_PHASES = {
    "data": "waiting for a batch",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer",
    "evaluation": "in evaluation",
}


def _what_happened(fate: Fate, step: str, is_ahead: bool, growth: Growth | None) -> tuple[str, str]:
    """The rest of the headline, and the advice."""
    here = place(fate.where)
    if fate.state is State.RAISED:
        error = fate.error or ""
        return f"failed {step}{here} with {first_sentence(error)}", fix_first(error)
    if fate.state is State.FINISHED:
        return f"left the loop {step}", SAME_BATCHES
    if fate.is_waiting and fate.is_between_steps:
        return f"left the loop {step}, or went into a collective of its own,{here}", SAME_BATCHES
    if is_ahead:
        return (
            f"went on alone {step}{here}, with an extra batch or a skipped collective",
            SAME_BATCHES,
        )
    if fate.is_hung or fate.still_s >= PATIENCE_SECONDS:
        doing = f", {_PHASES[fate.phase]}," if fate.phase in _PHASES else ""
        verb = "has hung" if fate.state is State.RUNNING else "hung"
        advice = "See what that line waits for."
        advice += f" {IN_A_WORKER}" * (fate.phase == "data")
        if fate.is_hung:
            advice += " Every thread's stack is in the rank's files."
        return f"{verb} {step}{doing} for at least {fate.still_s:.0f} s{here}", advice
    if fate.work and fate.state is not State.VANISHED:
        return (
            f"had been {fate.work} for {fate.work_s:.0f} s {step}{here}, when the others gave up",
            "Pass a longer timeout to init_process_group, or do that work before the job.",
        )
    if fate.state is State.SIGNALLED:
        return f"was ended by a signal {step}{here}", "Find out what sent it."
    if fate.state in (State.RUNNING, State.UNSEEN):
        return f"has been silent {step}", "Its process is stopped or frozen, or its host is down."
    if growth is not None and not growth.is_on_device:
        return f"died {step}, likely for lack of memory, which grew by {growth_of(growth)}", (
            "The kernel's log shows whether the system killed it."
        )
    return f"died {step} without a word", (
        "See the launcher's and the kernel's logs: for a kill by the system, as when memory runs "
        "out, a crash in native code or a lost host."
    )


def _users_first(where: list[Frame]) -> list[Frame]:
    return list(dict.fromkeys([*users_frames(where), *where]))


def _waiting_places(fates: Fates) -> str:
    places: dict[Frame, list[int]] = defaultdict(list)
    for rank, fate in fates.items():
        if fate.is_waiting and fate.where:
            places[_users_first(fate.where)[0]].append(rank)
    return "".join(
        f" {name_ranks(ranks).capitalize()} waited at {frame}."
        for frame, ranks in list(places.items())[:_MAX_PLACES]
    )


def _with_culprits(case: Case, stop: Stop, lost: list[int]) -> Claim:
    job, fates, culprits = case.job, case.group.fates, stop.culprits
    rank, fate = next(iter(culprits.items()))
    done, begun = progress_of(job.ranks[rank]) if rank in job.ranks else fate.progress
    step = f"in step {begun}" if done < begun else f"after step {done}"
    if done < begun and not fate.still_s and (fate.error is None or not job.histories):
        step = f"in or just after step {begun}"
    if not begun:
        step = "before its first step" if fate.phase in (None, "other", "data") else "in step 1"
    others = {other: fates[other] for other in fates if other not in culprits}
    is_ahead = bool(others) and all(
        f.is_waiting and f.is_between_steps and f.progress[1] < fate.progress[1]
        for f in others.values()
    )
    what, advice = _what_happened(fate, step, is_ahead, case.memory_growths.get(rank))
    if advice is SAME_BATCHES:
        advice = skipped_backward(job, rank, others) + advice
    if not stop.is_watched and fate.state not in (State.RAISED, State.FINISHED):
        what = f"hung, died or left the loop near step {begun}"
        advice = "Only a recording with a watchdog can show which."
    together = f"stopped the job: rank {rank} " * (len(culprits) > 1)
    return Claim(
        "error",
        list(culprits),
        f"{name_ranks(culprits).capitalize()} {together}{what}",
        advice + _waiting_places(others),
        {
            "last_step": begun,
            "where": list(map(str, _users_first(fate.where))),
            "error": fate.error,
            "lost_connection": [other for other in lost if other in others],
        },
        where=fate.where,
    )


def _unexplained(case: Case, stop: Stop, lost: list[int]) -> Claim:
    job, fates = case.job, case.group.fates
    missing = [rank for rank in range(job.world_size) if rank not in case.group.records]
    step = max(progress_of(records)[1] for records in job.ranks.values())
    when = f"near step {step}" if step else "before its first step"
    if missing:
        headline = f"The job stopped {when}, waiting for a rank that has no records"
        advice = f"Collect the files of {name_ranks(missing)}."
    elif stop.is_watched:
        headline = f"The job stopped {when} with every rank waiting for the others"
        advice = "Check the network, and that all ranks call the same collectives in one order."
    else:
        headline = f"The job stopped {when}, and these records do not show through whom"
        advice = "Only a recording with a watchdog can show it."
    places = {tuple(users_frames(fate.where)[:1]) for fate in fates.values()}
    return Claim(
        "error",
        missing if len(missing) == 1 else [],
        headline,
        f"{_waiting_places(fates)} {advice}".lstrip(),
        {
            "last_step": step,
            "where": [],
            "error": fates[lost[0]].error if lost else None,
            "lost_connection": lost,
        },
        where=places.pop() if len(places) == 1 and not missing else (),
    )


def _early_exit(case: Case, mismatch: Mismatch, lost: list[int]) -> Claim:
    job = case.job
    call, usual = (next(iter(side.values())) for side in (mismatch.odd, mismatch.usual))
    ranks, others = map(case.group.local, (mismatch.odd, mismatch.usual))
    done, begun = progress_of(job.ranks[ranks[0]]) if ranks[0] in job.ranks else (0, 0)
    what = f"left the loop after step {done}" if call.site.is_after_loop else "went on alone"
    return Claim(
        "error",
        ranks,
        f"{name_ranks(ranks).capitalize()} {what} and called {described_call(call)}",
        f"{skipped_backward(job, ranks[0], others)}{SAME_BATCHES} "
        f"{name_ranks(others).capitalize()} called {described_call(usual)}.",
        {
            "last_step": done if call.site.is_after_loop else begun,
            "where": list(map(str, _users_first(list(call.site.where)))),
            "error": None,
            "lost_connection": [rank for rank in lost if rank not in ranks],
        },
        where=call.site.where,
    )


def find(case: Case) -> Iterator[Claim]:
    if not case.tells_of_the_end:
        return
    lost = sorted(those(case.group.fates, lambda fate: fate.state is State.LOST_A_PEER))
    if (mismatch := case.group.mismatch) is not None and mismatch.is_early_exit:
        yield _early_exit(case, mismatch, lost)
    elif (stop := case.group.stop) is not None:
        yield (_with_culprits if stop.culprits else _unexplained)(case, stop, lost)


RULE = Rule("stopped", find)
