"""Ranks of which there are no records."""

from __future__ import annotations

from collections.abc import Iterator

from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.findings import name_ranks
from torchshim.ddp.diagnosing.rules.rule import Claim, Rule


def find(case: Case) -> Iterator[Claim]:
    job = case.job
    # Without DDP, ranks may train different models, as the stages of a pipeline do.
    known = case.group.records if job.kind == "plain" else job.ranks
    if missing := [rank for rank in range(job.world_size) if rank not in known]:
        yield Claim(
            "warning",
            missing,
            f"There are no records of {name_ranks(missing)}, out of {job.world_size}",
            "Collect the files from every host; if there are none, the rank never started or "
            "failed before its recording began.",
            {"world_size": job.world_size, "ranks_found": len(job.ranks)},
        )


RULE = Rule("missing_rank", find)
