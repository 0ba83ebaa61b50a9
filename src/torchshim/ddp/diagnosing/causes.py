"""Applying the rules to one job, and turning their claims into findings."""

from __future__ import annotations

from typing import NamedTuple

from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.findings import Finding, name_ranks
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.rules import RULES
from torchshim.ddp.diagnosing.rules.rule import Claim


class Cause(NamedTuple):
    """A finding, and the claim that it was made from, which supplies the verdict's wording."""

    finding: Finding
    claim: Claim


def _finding(job: Job, kind: str, claim: Claim) -> Finding:
    ranks, evidence = sorted(claim.ranks), dict(claim.evidence)
    message = f"{claim.headline}. {claim.details}"
    if claim.cause is not None:
        evidence["cause"] = claim.cause
    if claim.gain_ms is not None:
        evidence["gain_ms"] = round(claim.gain_ms, 3)
    if (in_world := list(map(job.global_rank, ranks))) != ranks:
        evidence["global_ranks"] = in_world
        message += (
            f" Ranks are numbered within the model's process group: its {name_ranks(ranks)} "
            f"means global {name_ranks(in_world)}."
        )
    file, line, _ = claim.line or (None, None, None)
    return Finding(
        kind, claim.severity, job.model, ranks, message, evidence, claim.phase, job.run, file, line
    )


def causes_of(case: Case) -> list[Cause]:
    found = [(rule, claim) for rule in RULES for claim in rule.find(case)]

    def is_superseded(kind: str, claim: Claim) -> bool:
        return any(
            kind in rule.supersedes and rule.supersedes[kind](case, other, claim)
            for rule, other in found
        )

    return [
        Cause(_finding(case.job, rule.kind, claim), claim)
        for rule, claim in found
        if not is_superseded(rule.kind, claim)
    ]
