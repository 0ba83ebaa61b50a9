"""Gradients that DDP reduces in many small pieces."""

from __future__ import annotations

from collections.abc import Iterator

from torchshim._common.text import byte_size
from torchshim.ddp.diagnosing.case import Case
from torchshim.ddp.diagnosing.rules.rule import Claim, Rule

_MIB = 2**20


def find(case: Case) -> Iterator[Claim]:
    # Every rank adopts the first rank's bucket layout. `bucket_sizes` is only the initial layout.
    record = next(iter(case.job.latest.values()))
    count = len(record.rebuilt_bucket_sizes or []) or record.num_buckets_reduced or 0
    cap = record.bucket_cap_bytes or 25 * _MIB
    if (0 < cap < _MIB and count >= 3) or (0 < cap < 5 * _MIB and count >= 50):
        mean = (record.total_parameter_size_bytes or 0) // count
        yield Claim(
            "warning",
            list(case.job.ranks),
            f"Gradients travel in {count} buckets of {byte_size(mean)} on average, and each costs "
            "an all-reduce",
            f"Raise bucket_cap_mb, now {byte_size(cap)}, toward its default, 25.",
            {"buckets": count, "mean_bucket_bytes": mean, "bucket_cap_bytes": cap},
        )


RULE = Rule("small_buckets", find)
