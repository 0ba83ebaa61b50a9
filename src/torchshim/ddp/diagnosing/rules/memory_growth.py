"""Ranks whose memory keeps growing."""

from __future__ import annotations

from collections.abc import Iterator

from torchshim.ddp.diagnosing.analyses.fates import State
from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.findings import name_ranks
from torchshim.ddp.diagnosing.rules.advice import growth_of
from torchshim.ddp.diagnosing.rules.rule import Claim, Rule

_MOST_MS_FOR_A_MIB = 4.0  # to allocate; a virtual machine can take over 3 ms


def find(case: Case) -> Iterator[Claim]:
    if not (growths := case.memory_growths):
        return
    rank, growth = max(growths.items(), key=lambda entry: entry[1].bytes_per_step)
    fate = case.group.fates.get(rank)
    has_died = fate is not None and fate.state is State.VANISHED and not growth.is_on_device
    memory = "GPU memory" if growth.is_on_device else "memory"
    most = "up to " * (len(growths) > 1)
    death = ", which is the likely cause of its death" * has_died
    yield Claim(
        "warning",
        list(growths),
        f"The {memory} of {name_ranks(growths)} grew by {most}{growth_of(growth)}{death}",
        "Look for what each step keeps, such as a list of outputs or a loss that is added up "
        "without .item() or .detach(). A cache that fills in the first epoch looks the same.",
        {"bytes_per_step": round(growth.bytes_per_step), "last_bytes": round(growth.last_bytes)},
    )


def _is_allocation(case: Case, own: Claim, slow: Claim) -> bool:
    """Whether allocating the new memory explains the slowdown, which then needs no finding."""
    growths = [case.memory_growths.get(rank) for rank in slow.ranks or case.job.ranks]
    return all(
        growth is not None
        and not growth.is_on_device
        and (slow.gain_ms or 0) <= _MOST_MS_FOR_A_MIB * growth.bytes_per_step / 2**20
        for growth in growths
    )


RULE = Rule(
    "memory_growth",
    find,
    supersedes=dict.fromkeys(("straggler", "slow_line", "input_bound"), _is_allocation),
)
