"""Places in the order of our samplers, and the states that store them."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torchshim._checks import INT64_MAX, integer, wrong_type

STATE_VERSION = 1
MAX_EPOCH = INT64_MAX - 1


class Place(NamedTuple):
    epoch: int
    position: int  # rows of the epoch that all ranks together have had


class Resume(NamedTuple):
    """Where a pass starts, once its epoch is named."""

    epoch: int = 0
    position: int = 0
    is_loaded: bool = False

    def start(self, epoch: int, size: int) -> Place:
        if epoch == self.epoch:
            return Place(epoch, self.position)
        # A state from after an epoch's last batch names the next epoch, but a loop that saved its
        # own counter with it comes back to the finished one.
        is_finished = self.is_loaded and (epoch + 1, 0) == (self.epoch, self.position)
        return Place(epoch, size if is_finished else 0)


class Cursor:
    """How far one iteration over a sampler has come."""

    def __init__(self, start: Place, replicas: int, size: int, epoch_changes: int) -> None:
        self.start, self.epoch_changes = start, epoch_changes
        self._replicas, self._size = replicas, size
        self.fetched = 0
        self.block: Iterator[int] = iter(())
        self.exhausted = False

    @property
    def place(self) -> Place:
        taken = self.fetched - operator.length_hint(self.block)
        position = self.start.position + taken * self._replicas
        if self.exhausted or (taken and position >= self._size):
            return Place(self.start.epoch + 1, 0)
        return Place(self.start.epoch, position)


def state_at(place: Place, order_key: Mapping[str, object]) -> dict[str, Any]:
    return {"version": STATE_VERSION, **order_key, **place._asdict()}


def require_state(state: object, newest_version: int = STATE_VERSION) -> None:
    if not isinstance(state, Mapping):
        raise wrong_type("the state", "a dict from state_dict()", state)
    if "version" not in state:
        raise ValueError("this is not a loader's state: it has no 'version'")
    if integer("the state's version", state["version"], 1) > newest_version:
        raise ValueError(f"the state has version {state['version']}: upgrade torchshim to load it")


def resume_from(state: Mapping[str, Any], order_key: Mapping[str, object], size: int) -> Resume:
    """Raises ValueError if the state is for another order of rows."""
    require_state(state)
    for key, ours in {**order_key, "epoch": None, "position": None}.items():
        if key not in state:
            raise ValueError(f"the state is incomplete: it has no {key!r}")
        if ours is not None and state[key] != ours:
            advice = "; only ElasticSampler resumes on other ranks" if key == "num_replicas" else ""
            raise ValueError(
                f"the state is for {key}={state[key]!r}, but this loader has {ours!r}{advice}"
            )
    epoch = integer("the state's epoch", state["epoch"], 0, MAX_EPOCH)
    position = integer("the state's position", state["position"], 0, size)
    return Resume(epoch, position, is_loaded=True)
