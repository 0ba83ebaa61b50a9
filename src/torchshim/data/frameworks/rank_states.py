"""Putting every rank's state in a checkpoint that a framework writes as one file.

The states go through the process group's store. A collective could hang if a signal starts the
save, or if only one rank saves.
"""

from __future__ import annotations

import contextlib
import datetime
import pickle
import sys
from collections.abc import Mapping
from typing import Any

from torchshim.data.ranks import GivenRanks

_WAIT = datetime.timedelta(seconds=10)


def differs_by_rank(state: Mapping[str, Any]) -> bool:
    return bool(state["version"] > 1 and not state.get("epochs"))


class RankStates:
    def __init__(self) -> None:
        self._posted: list[str] = []

    def exchange(self, moment: str, state: Any, gathers: bool) -> dict[int, Any]:
        """Posts this rank's state. With `gathers`, returns all those for `moment`, by rank."""
        if (group := GivenRanks(None, None).in_process_group()) is None:
            return {}
        replicas, own_rank = group
        store = sys.modules["torch.distributed"].distributed_c10d._get_default_store()
        keys = [f"torchshim/{moment}/{rank}" for rank in range(replicas)]
        store.set(own := keys[own_rank], pickle.dumps(state))
        self._posted.append(own)
        if len(self._posted) > 2:  # a slower rank may still be reading the one before
            store.delete_key(self._posted.pop(0))
        if not gathers or len(keys) == 1:
            return {}
        with contextlib.suppress(RuntimeError):  # some rank is at another step, or does not save
            store.wait(keys, _WAIT)
        arrived = (rank for rank, key in enumerate(keys) if store.check([key]))
        return {rank: pickle.loads(store.get(keys[rank])) for rank in arrived}


def with_ranks(state: Mapping[str, Any], by_rank: Mapping[int, Any]) -> dict[str, Any]:
    """The first rank's state with the others under "ranks", or `state` if there are no others."""
    if len(by_rank) < 2:
        return dict(state)
    first, *others = sorted(by_rank)
    return {**by_rank[first], "ranks": {rank: by_rank[rank] for rank in others}}


def state_of_rank(state: Mapping[str, Any], rank: int) -> dict[str, Any]:
    own = state.get("ranks", {}).get(rank, state)
    return {key: value for key, value in own.items() if key != "ranks"}
