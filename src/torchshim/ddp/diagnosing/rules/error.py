"""A rank's own exception, or its reducer's. Losing a peer and Ctrl-C do not count."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from torchshim.ddp.diagnosing.analyses.fates import (
    error_of,
    lost_a_peer,
    progress_of,
    was_interrupted,
)
from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.findings import name_ranks
from torchshim.ddp.diagnosing.rules.advice import first_sentence, fix_first, place
from torchshim.ddp.diagnosing.rules.rule import Claim, Rule
from torchshim.ddp.recording.stacks import users_frames


def find(case: Case) -> Iterator[Claim]:
    job = case.job
    errors = {rank: text for rank, records in job.ranks.items() if (text := error_of(records))}
    followers = [r for r, text in errors.items() if lost_a_peer(text, job.ranks[r].history)]
    groups: dict[str, list[int]] = defaultdict(list)
    for rank, text in errors.items():
        if rank not in followers and not was_interrupted(text):
            groups[re.sub(r"\d+", "", text)[:100]].append(rank)
    for ranks in groups.values():
        text, records = errors[ranks[0]], job.ranks[ranks[0]]
        history = records.history
        step = progress_of(records)[1] if history else records.latest.iteration
        where = history.end.where if history and history.end else []
        after = f"Then {name_ranks(followers)} lost the connection. " if followers else ""
        yield Claim(
            "error",
            ranks,
            f"{name_ranks(ranks).capitalize()} failed near step {step}: {first_sentence(text)}"
            + f",{place(where)}" * bool(users_frames(where)),
            after + fix_first(text),
            {"error": text, "step": step, "lost_connection": followers},
            where=where,
        )


RULE = Rule("error", find)
