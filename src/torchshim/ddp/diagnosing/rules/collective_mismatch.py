"""Ranks that have called different collectives."""

from __future__ import annotations

from collections.abc import Iterator

from torchshim.ddp.diagnosing.analyses.collective_order import Mismatch, place_of
from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.rules.advice import (
    SAME_BATCHES,
    capitalized,
    skipped_backward,
    who_called,
)
from torchshim.ddp.diagnosing.rules.rule import Claim, Rule, always
from torchshim.ddp.recording.record_format import BUFFERS, GRADIENTS


def _advice(case: Case, mismatch: Mismatch, ranks: list[int], others: list[int]) -> str:
    odd, usual = next(iter(mismatch.odd.values())), next(iter(mismatch.usual.values()), None)
    if any(c and c.operation == BUFFERS and c.site.phase == "evaluation" for c in (odd, usual)):
        return (
            "A DDP model broadcasts its buffers whenever it is called, which needs every rank. To "
            "validate on one rank, call model.module instead."
        )
    if odd.channel.is_route or (usual is not None and usual.channel.is_route):
        return "Give every send a receive of the same size, in an order that both ranks can follow."
    if usual is not None and place_of(usual) == place_of(odd) and usual.channel == odd.channel:
        return "Pass tensors of one size, and the same root, on every rank."
    if usual is not None and odd.operation == GRADIENTS:
        return f"It went on alone, with an extra batch or a skipped collective. {SAME_BATCHES}"
    if usual is not None and usual.operation == GRADIENTS and "barrier" in odd.operation:
        return (
            f"Either only it makes this call, or it has left the loop early. "
            f"{skipped_backward(case.job, ranks[0], others)}{SAME_BATCHES}"
        )
    return (
        "Every rank must call the same collectives in the same order: run that line on all ranks "
        "or on none, and give them the same number of batches."
    )


def find(case: Case) -> Iterator[Claim]:
    if not case.tells_of_the_end or (mismatch := case.group.mismatch) is None:
        return
    if mismatch.is_early_exit:
        return  # the `stopped` rule reports that

    ranks, others = map(case.group.local, (mismatch.odd, mismatch.usual))
    odd, usual = next(iter(mismatch.odd.values())), next(iter(mismatch.usual.values()), None)
    headline = capitalized(who_called(mismatch.odd, case.group))
    if usual is None:
        headline += ", and no other rank answered"
    else:
        headline += f", while {who_called(mismatch.usual, case.group)}"
    doubt = " The records do not show which side is wrong." * (not mismatch.is_certain)
    yield Claim(
        "error",
        ranks if mismatch.is_certain else sorted(ranks + others),
        headline,
        _advice(case, mismatch, ranks, others) + doubt,
        {
            "operation": odd.operation,
            "bytes": odd.size if odd.size >= 0 else None,
            "other_operation": usual and usual.operation,
            "other_ranks": others,
            "last_step": case.group.fates[ranks[0]].progress[1]
            if ranks[0] in case.group.fates
            else 0,
        },
        where=odd.site.where,
    )


def _is_consequence(case: Case, own: Claim, error: Claim) -> bool:
    histories = (case.group.histories.get(rank) for rank in error.ranks)
    return not any(history and history.is_own_error for history in histories)


RULE = Rule("collective_mismatch", find, supersedes={"stopped": always, "error": _is_consequence})
