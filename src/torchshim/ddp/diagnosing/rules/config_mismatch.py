"""Ranks that have built DDP with different settings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.findings import name_ranks, some_of
from torchshim.ddp.diagnosing.rules.rule import Claim, Rule

# For each setting, whether a disagreement can hang the job or corrupt it, rather than only slow it.
_SETTINGS = {
    "world_size": True,
    "backend_name": True,
    "num_parameter_tensors": True,
    "total_parameter_size_bytes": True,
    "dtypes": True,
    "find_unused_parameters": True,
    "broadcast_buffers": True,
    "has_sync_bn": True,
    "static_graph": True,
    "comm_hook": True,
    "join_uneven_inputs": True,
    "bucket_cap_bytes": False,
    "gradient_as_bucket_view": False,
}
_SET_AFTER_CONSTRUCTION = ("static_graph", "comm_hook", "join_uneven_inputs")


def find(case: Case) -> Iterator[Claim]:
    evidence: dict[str, dict[str, list[int]]] = {}
    odd: set[int] = set()
    latest = case.job.latest
    for key in _SETTINGS:
        groups: dict[str, list[int]] = defaultdict(list)
        for rank, record in latest.items():
            value = record.raw(key)
            # An absent key means "off" only once the rank has got as far as a step.
            if record.avg_forward_time if key in _SET_AFTER_CONSTRUCTION else value is not None:
                groups["unset" if value is None else str(value)].append(rank)
        if len(groups) > 1:
            evidence[key] = dict(groups)
            odd.update(*sorted(groups.values(), key=len, reverse=True)[1:])
    if evidence:
        differences = "; ".join(
            f"{key} is " + some_of(f"{v} on {name_ranks(ranks)}" for v, ranks in groups.items())
            for key, groups in evidence.items()
        )
        is_fatal = any(_SETTINGS[key] for key in evidence)
        risk = "can hang the job" if is_fatal else "DDP accepts in silence"
        yield Claim(
            "error" if is_fatal else "warning",
            sorted(odd),
            f"Settings differ, which {risk}: {differences}",
            "Build DDP alike on every rank.",
            evidence,
        )


RULE = Rule("config_mismatch", find)
