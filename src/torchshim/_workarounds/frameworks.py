"""Telling when Accelerate or Lightning is the caller.

Neither has a hook for a loader of another class. Accelerate copies a loader's attributes into
torch's own DataLoader, and Lightning resumes a loader without saying which epoch comes next.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from types import FrameType

_NEARBY_FRAMES = 6
_SHARDERS = {
    "BatchSamplerShard": "do not pass its loader to Accelerate",
    "_DatasetSamplerWrapper": "tell Lightning use_distributed_sampler=False",
}


def _nearby_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_NEARBY_FRAMES):
        if frame is not None:
            yield frame
            frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def rebuilding_framework() -> str | None:
    """The framework that called the function that asks this, in order to copy a loader."""
    frame = sys._getframe(2)
    if _module_of(frame) == "accelerate.data_loader":
        return "Accelerate"
    return (
        "Lightning" if frame.f_code.co_name == "_dataloader_init_kwargs_resolve_sampler" else None
    )


def collate_fn_of_caller() -> object:
    """What will collate the examples, if torch's fetcher called the function that asks this."""
    return getattr(sys._getframe(2).f_locals.get("self"), "collate_fn", None)


def batches_in_lightnings_epoch(loader: object) -> float | None:
    """How many batches Lightning takes of this loader, if Lightning is loading its state."""
    for frame in _nearby_frames():
        if _module_of(frame).endswith(".utilities.combined_loader"):
            combined = frame.f_locals["self"]
            limits = zip(combined.flattened, combined.limits or (), strict=False)
            return next((limit for each, limit in limits if each is loader), math.inf)
    return None


def framework_sharding_again() -> str | None:
    """If a framework is reading a sampler in order to shard it, how to keep it from that."""
    for frame in _nearby_frames():
        if _module_of(frame).startswith(("accelerate.", "lightning", "pytorch_lightning.")):
            reader = frame.f_locals.get("self")
            is_sharding = getattr(reader, "num_processes", None) != 1
            if is_sharding and (advice := _SHARDERS.get(type(reader).__name__)):
                return advice
    return None
