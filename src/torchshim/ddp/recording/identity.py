"""The ids by which the ranks' files are matched up: of the run, and of each model in it."""

from __future__ import annotations

import os
import time
import weakref
from typing import Any

from torchshim import _torch

_model_ids: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_taken_ids: set[tuple[str, str]] = set()


def run_id() -> str:
    """The first rank to ask puts its own proposal in the job's store. Nobody waits for anybody."""
    import torch.distributed as dist

    proposal = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.urandom(3).hex()}"
    key = f"torchshim/run/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    return store.compare_set(key, "", proposal).decode()


def model_id(model: Any, run: str) -> str:
    """The class name, made unique in the order in which every rank records its models."""
    import torch.distributed as dist

    if model not in _model_ids:
        members = dist.get_process_group_ranks(model.process_group)
        is_subgroup = len(members) < dist.get_world_size()
        name = type(_torch.uncompiled(model.module)).__name__ + (
            f" (group of rank {members[0]})" if is_subgroup else ""
        )
        numbered = (f"{name}#{n}" if n > 1 else name for n in range(1, len(_taken_ids) + 2))
        _model_ids[model] = next(free for free in numbered if (run, free) not in _taken_ids)
        _taken_ids.add((run, _model_ids[model]))
    return _model_ids[model]
