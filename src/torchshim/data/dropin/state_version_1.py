"""Reads version 1 of a `DataLoader`'s state."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from typing import Any

from torchshim._common.argument_checks import flag, instance, integer
from torchshim._common.stack_frames import user_stacklevel
from torchshim.data.dropin.inspection import Inspection
from torchshim.data.dropin.resume_state import ResumeState, replayed_order
from torchshim.data.dropin.sampler_chain import attributes_of
from torchshim.data.generators import is_generator
from torchshim.data.randomness import saved_randomness
from torchshim.data.variables import Snapshot, only


def parsed(state: Mapping[str, Any], key: str) -> Any:
    try:
        return json.loads(instance(f"the state's {key}", state[key], str))
    except json.JSONDecodeError as error:
        raise ValueError(f"the state is damaged: its {key!r} is not JSON ({error})") from None


def _own_generator_names(loader: Inspection) -> list[str]:
    held = (value for sampler in loader.samplers for value in attributes_of(sampler).values())
    generators = filter(is_generator, (loader.loaders_generator, *held))
    names = dict.fromkeys(map(loader.variables.name_of, generators))
    return [name for name in names if name and name != "torch"]


def _snapshot(loader: Inspection, epochs: Any, own: Any, shared: Any) -> Snapshot:
    if not all(isinstance(part, list) for part in (epochs, own, shared)):
        raise ValueError("the state is damaged: its epochs and generators must be lists")
    if not all(epoch is None or type(epoch) is int for epoch in epochs):
        raise ValueError(f"the state is damaged: {epochs!r} cannot be epochs")
    states = dict(zip(_own_generator_names(loader), own, strict=False))
    states.update(zip(("torch", "random", "numpy"), shared, strict=False))
    snapshot = {
        name: bytes.fromhex(state) if isinstance(state, str) else state
        for name, state in states.items()
        if name in loader.variables.generators
    }
    loader.variables.require_restorable(snapshot)
    return snapshot | {f"epoch {i}": epoch for i, epoch in enumerate(epochs)}


def read(state: Mapping[str, Any], rank: int, own: Any, loader: Inspection) -> ResumeState:
    """Reads a version 1 state. `own` is its `rank_<n>` entry, present only for a random order."""
    generators: list[Any] = [([], [])] * 3
    checks = [None, None]
    if loader.order_may_be_random:
        generators, checks = parsed(own, "generators"), parsed(own, "checks")
    pairs = zip(parsed(state, "epochs"), generators, strict=True)
    opened, first, now = (_snapshot(loader, epochs, *states) for epochs, states in pairs)
    batches = integer("the state's batches", state["batches"])
    drawn = integer("the state's drawn", state["drawn"], batches)
    epoch = state["epoch"]
    saved = ResumeState(saved_randomness(rank, now), batches=batches)
    if epoch is not None:
        saved.epoch = integer("the state's epoch", epoch, -(2**63))
        latest = next((each for each in only(now, "epoch").values() if each is not None), epoch)
        saved.next_epoch = latest if latest > epoch or not state["under_way"] else None
    if flag("the state's under_way", state["under_way"]):
        saved.order = replayed_order(opened, first, batches, drawn)
        saved.order["version 1 checks"] = first_check, _ = checks
        integer("the state's check", first_check or 0)
    if rank != loader.rank and loader.order_may_be_random:
        saved.randomness["synchronized"] = list(only(now, "generator"))
        message = "the state is another rank's, so it resumes exactly only if all were seeded alike"
        warnings.warn(message, stacklevel=user_stacklevel())
    return saved
