"""Which rank this process is, and of how many."""

from __future__ import annotations

import os
import sys
import warnings
from typing import NamedTuple

from torchshim._common.stack_frames import user_stacklevel


def _from_environment(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"the environment variable {name} must be a whole number, not {text!r}")
    return int(text) if text else default


def this_rank(samplers_rank: int | None) -> int:
    """The rank under which this process saves its state.

    It comes from the process group, or else from the sampler, or else from RANK.
    """
    if (ranks := GivenRanks(None, None).in_process_group()) is not None:
        return ranks[1]
    return _from_environment("RANK", 0) if samplers_rank is None else samplers_rank


class GivenRanks(NamedTuple):
    """The user's `num_replicas` and `rank`. None is filled in from the job."""

    num_replicas: int | None
    rank: int | None

    def in_process_group(self) -> tuple[int, int] | None:
        """The number of ranks and this one, or None while there is no process group."""
        group = sys.modules.get("torch.distributed")
        if not (group and group.is_available() and group.is_initialized()):
            return None
        replicas = group.get_world_size() if self.num_replicas is None else self.num_replicas
        if self.rank is not None:
            return replicas, self.rank
        return replicas, 0 if replicas == 1 else group.get_rank()

    def in_environment(self) -> tuple[int, int]:
        replicas = self.num_replicas
        if replicas is None:
            replicas = _from_environment("WORLD_SIZE", 1)
        if self.rank is not None or replicas == 1:
            return replicas, 0 if self.rank is None else self.rank
        if not os.environ.get("RANK", "").strip():
            warnings.warn(
                "no rank was given, and there is neither a process group nor RANK: using rank 0 "
                "until a process group starts",
                stacklevel=user_stacklevel(),
            )
        return replicas, _from_environment("RANK", 0)
