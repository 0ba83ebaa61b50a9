"""torch.distributed.checkpoint, which fails on any key of a new state that a checkpoint lacks.

Version 1 of a `DataLoader`'s state had a key for its rank only if the order was random. The loader
cannot tell which checkpoint its state will be filled from, so torch's load planner is wrapped to
drop that key if the checkpoint lacks it.
"""

from __future__ import annotations

import functools
import operator
import re
import sys
from typing import Any

_RANKS_KEY = re.compile(r"(.*)(rank_\d+)\.generators")


def _drop_unsaved_ranks(planner: Any) -> None:
    wanted, stored = planner.state_dict, planner.metadata.state_dict_metadata
    for match in filter(None, map(_RANKS_KEY.fullmatch, list(wanted))):
        prefix, rank = match.groups()
        kind = wanted.get(f"{prefix}loader")
        is_ours = isinstance(kind, str) and kind == "DataLoader" and f"{prefix}loader" in stored
        if is_ours and not any(key.startswith(f"{prefix}rank_") for key in stored):
            path = planner.mappings[match.string][:-2]
            del functools.reduce(operator.getitem, path, planner.original_state_dict)[rank]
            for key in [key for key in wanted if key.startswith(f"{prefix}{rank}.")]:
                del wanted[key]


@functools.cache
def _wrap(planner_class: Any) -> None:
    stock = planner_class.create_local_plan

    @functools.wraps(stock)
    def create_local_plan(planner: Any) -> Any:
        if planner.flatten_state_dict and planner.metadata is not None:
            _drop_unsaved_ranks(planner)
        return stock(planner)

    planner_class.create_local_plan = create_local_plan


def watch_distributed_checkpoint() -> None:
    """Wraps the load planner, if the program has imported torch.distributed.checkpoint."""
    module = sys.modules.get("torch.distributed.checkpoint.default_planner")
    if planner_class := getattr(module, "DefaultLoadPlanner", None):
        _wrap(planner_class)
