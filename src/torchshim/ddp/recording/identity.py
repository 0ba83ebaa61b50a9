"""The ids by which the ranks' files are matched up: of the run, and of each model in it."""

from __future__ import annotations

import hashlib
import os
import time
import weakref
from typing import Any, NamedTuple

import torch.distributed as dist

from torchshim.ddp.recording.failure import reraise_if_the_jobs
from torchshim.ddp.torch_internals import unwrapped

_RENDEZVOUS_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")

_runs: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()  # by world group
_model_ids: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_taken_ids: set[tuple[str, str]] = set()


class Place(NamedTuple):
    rank: int
    world_size: int


ALONE = Place(0, 1)


def place_from_launcher() -> Place | None:
    """RANK alone is not enough, as some schedulers set it for the launcher too."""
    texts = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
    if all(text.isdecimal() for text in texts) and int(texts[0]) < int(texts[1]):
        return Place(int(texts[0]), int(texts[1]))
    return None


def rendezvous() -> str:
    """Equal for the processes of a job, even before they have met."""
    values = repr([os.environ.get(name) for name in _RENDEZVOUS_VARIABLES])
    return hashlib.sha256(values.encode()).hexdigest()[:8]


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.urandom(3).hex()}"


def _agreed_run_id(store: Any) -> str:
    """The first rank to ask puts its proposal in the store. Nobody waits for anybody.

    A launcher may keep the store over a restart, and its nodes count restarts differently. So each
    rank marks the id that it takes. If it finds its own mark there, the id is an earlier run's, and
    it moves on to the next.
    """
    key = f"torchshim/run/{dist.get_world_size()}"
    while True:
        run: str = store.compare_set(key, "", new_run_id()).decode()
        key = f"torchshim/after/{run}"
        if not store.check([key]) and store.add(f"torchshim/{run}/{dist.get_rank()}", 1) == 1:
            return run


def shared_run_id() -> str | None:
    """None if the process group has no store that works, as with MPI."""
    world: Any = dist.group.WORLD
    if world not in _runs:
        try:
            _runs[world] = _agreed_run_id(world.get_group_store())
        except Exception as error:  # a store may be of any class, with any errors
            reraise_if_the_jobs(error)
            _runs[world] = None
    return _runs[world]


def class_name(module: Any) -> str:
    """FSDP2 and `replicate` put a class of their own in front of the model's."""
    cls = type(unwrapped(module))
    first, *others = cls.__bases__
    is_made = len(others) == 1 and first.__module__.startswith("torch.distributed.")
    return str((others[0] if is_made else cls).__name__)


def unique_name(name: str, run: str) -> str:
    """Numbers a repeated name. The ranks agree, as they record their models in the same order."""
    numbered = (f"{name}#{n}" if n > 1 else name for n in range(1, len(_taken_ids) + 2))
    free = next(candidate for candidate in numbered if (run, candidate) not in _taken_ids)
    _taken_ids.add((run, free))
    return free


def ddp_model_id(model: Any, module: Any, run: str) -> str:
    if model not in _model_ids:
        members = dist.get_process_group_ranks(model.process_group)
        group = f" (group of rank {members[0]})" * (len(members) < dist.get_world_size())
        _model_ids[model] = unique_name(class_name(module) + group, run)
    return _model_ids[model]
