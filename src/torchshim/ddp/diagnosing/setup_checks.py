"""What is wrong with how a job was set up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from torchshim._text import byte_size
from torchshim.ddp.diagnosing.findings import Finding, name_ranks, some_of
from torchshim.ddp.diagnosing.jobs import Job

_MIB = 2**20

# Whether ranks that disagree on it can hang or go wrong, rather than just run unevenly.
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


def find_mismatches(job: Job) -> Iterator[Finding]:
    evidence: dict[str, dict[str, list[int]]] = {}
    odd: set[int] = set()
    latest = job.latest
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
        message = f"Settings differ, which {risk}: {differences}. Build DDP alike on every rank."
        yield job.finding(
            "config_mismatch", "error" if is_fatal else "warning", odd, message, None, **evidence
        )


def find_small_buckets(job: Job) -> Iterator[Finding]:
    # Every rank takes over the first rank's layout, and bucket_sizes is only the initial one.
    record = next(iter(job.latest.values()))
    count = len(record.rebuilt_bucket_sizes or []) or record.num_buckets_reduced or 0
    cap = record.bucket_cap_bytes or 25 * _MIB
    if (0 < cap < _MIB and count >= 3) or (0 < cap < 5 * _MIB and count >= 50):
        mean = (record.total_parameter_size_bytes or 0) // count
        yield job.finding(
            "small_buckets",
            "warning",
            job.ranks,
            f"Gradients travel in {count} buckets of {byte_size(mean)} on average, and each costs "
            f"an all-reduce. Raise bucket_cap_mb, now {byte_size(cap)}, toward its default, 25.",
            buckets=count,
            mean_bucket_bytes=mean,
            bucket_cap_bytes=cap,
        )


def find_missing_ranks(job: Job) -> Iterator[Finding]:
    if missing := [rank for rank in range(job.world_size) if rank not in job.ranks]:
        yield job.finding(
            "missing_rank",
            "warning",
            missing,
            f"There are no records of {name_ranks(missing)}, out of {job.world_size}. Collect "
            "the files from every host; if there are none, the rank failed before or in DDP's "
            "constructor.",
            world_size=job.world_size,
            ranks_found=len(job.ranks),
        )
