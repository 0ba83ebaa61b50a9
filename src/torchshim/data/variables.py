"""The mutable state that decides later batches: generators, epochs and `state_dict`s."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import operator
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torchshim._common.torch_internals import is_nn_module
from torchshim.data.generators import (
    GLOBAL_NAMES,
    copy_with_state,
    global_generators,
    is_generator,
    set_state,
    state_of,
)
from torchshim.data.reachable import reachable
from torchshim.data.torch_internals import start_cuda

Snapshot = dict[str, Any]
"""Values by name: one of `GLOBAL_NAMES`, "generator <path>", "epoch <n>" or "state <n>"."""


class Frozen(bytes):
    """A pickled copy of what a user's `state_dict()` returned."""

    @classmethod
    def of(cls, state: object) -> Frozen:
        return cls(pickle.dumps(state))

    def thawed(self) -> Any:
        return pickle.loads(self)


def has_state(value: object) -> bool:
    """Whether it has a state to save. An `nn.Module` does not count: its state is the data."""
    has_methods = hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
    return has_methods and not is_nn_module(value)


def frozen_state(value: Any) -> Frozen | None:
    """The object's state, or None if it raises: torch never asks, so that must not stop a loop."""
    try:
        return Frozen.of(value.state_dict())
    except Exception:
        return None


def epoch_of(holder: object) -> int | None:
    for name in ("epoch", "_epoch"):
        # A dataset's `__getattr__` may raise anything, and a tensor need not be one whole number.
        with contextlib.suppress(Exception):
            if (epoch := getattr(holder, name, None)) is not None:
                return operator.index(epoch)
    return None


def set_epoch(holder: Any, epoch: int) -> None:
    if hasattr(holder, "set_epoch"):
        holder.set_epoch(epoch)
    else:
        with contextlib.suppress(AttributeError):  # a property may only report another's epoch
            setattr(holder, "epoch" if hasattr(holder, "epoch") else "_epoch", epoch)


def only(snapshot: Snapshot, *prefixes: str) -> Snapshot:
    return {name: value for name, value in snapshot.items() if name.startswith(prefixes)}


def only_generators(snapshot: Snapshot) -> Snapshot:
    return only(snapshot, "generator", *GLOBAL_NAMES)


@dataclasses.dataclass
class Variables:
    generators: dict[str, Any] = dataclasses.field(default_factory=dict)
    epoch_holders: dict[str, Any] = dataclasses.field(default_factory=dict)
    stateful: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The objects to search for generators again, since a dataset may make one on its first read.
    roots: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Saved states of generators that do not exist yet.
    unplaced: Snapshot = dataclasses.field(default_factory=dict)
    uses_cuda: bool = False  # whether CUDA's generator counts, once there is one

    @classmethod
    def of(
        cls, roots: Mapping[str, Any], global_names: Iterable[str], skipped: Iterable[Any] = ()
    ) -> Variables:
        names = list(global_names)
        variables = cls(global_generators(names), roots=roots, uses_cuda="cuda" in names)
        variables.find_generators(skipped)
        return variables

    def find_generators(self, skipped: Iterable[Any] = ()) -> None:
        shared = {id(each): name for name, each in global_generators().items()}
        known = set(map(id, self.generators.values()))
        for path, value in reachable(self.roots, skipped).items():
            if is_generator(value) and id(value) not in known:
                self.generators[shared.get(id(value), f"generator {path}")] = value

    def __or__(self, other: Variables) -> Variables:
        """The union. Later searches for generators start only from the roots of `other`."""
        known = set(map(id, self.generators.values()))
        return Variables(
            self.generators | {k: v for k, v in other.generators.items() if id(v) not in known},
            self.epoch_holders | other.epoch_holders,
            self.stateful | other.stateful,
            other.roots,
            uses_cuda=self.uses_cuda or other.uses_cuda,
        )

    def follow_cuda(self) -> None:
        """A program may start CUDA, or choose its GPU, after it has made the loader."""
        if self.uses_cuda and (current := global_generators(["cuda"])):
            self.generators = self.generators | current

    def start_cuda_for(self, snapshot: Snapshot) -> None:
        if self.uses_cuda and "cuda" in snapshot and "cuda" not in self.generators:
            start_cuda()
            self.follow_cuda()

    def rewind_cuda_to_its_seed(self) -> None:
        """Gives CUDA's generator the state that it has when CUDA starts."""
        if (generator := self.generators.get("cuda")) is not None:
            generator.manual_seed(generator.initial_seed())

    def name_of(self, generator: object) -> str | None:
        return next((name for name, each in self.generators.items() if each is generator), None)

    def generator_states(self, names: Iterable[str] | None = None) -> Snapshot:
        found = self.generators
        return {name: state_of(found[name]) for name in (found if names is None else names)}

    def snapshot(self) -> Snapshot:
        if "cuda" not in self.generators:
            self.follow_cuda()
        snapshot = self.unplaced | self.generator_states()
        for name, holder in self.epoch_holders.items():
            snapshot[name] = epoch_of(holder)
        for name, value in self.stateful.items():
            snapshot[name] = frozen_state(value)
        return snapshot

    def require_restorable(self, snapshot: Snapshot) -> None:
        """Raises ValueError if a saved generator state does not fit, before anything is changed."""
        for name in snapshot.keys() & self.generators.keys():
            copy_with_state(self.generators[name], snapshot[name])

    def restore(self, snapshot: Snapshot) -> None:
        """Sets generators, then epochs, then objects' own states, which so take precedence."""
        self.start_cuda_for(snapshot)
        for name, value in snapshot.items():
            if (generator := self.generators.get(name)) is not None:
                set_state(generator, value)
            elif name.startswith("generator dataset"):
                self.unplaced[name] = value
        for name, holder in self.epoch_holders.items():
            if snapshot.get(name) not in (None, epoch_of(holder)):
                set_epoch(holder, snapshot[name])
        for name, owner in self.stateful.items():
            if (state := snapshot.get(name)) is not None:
                owner.load_state_dict(state.thawed())

    def make_missing_generators(self, read: Callable[[], object]) -> None:
        """Reads the dataset once, so that it creates its lazy generators, and restores them."""
        if self.unplaced:
            snapshot = self.snapshot()
            with contextlib.suppress(Exception):  # the real read will raise it
                read()
            self.find_generators()
            self.restore(snapshot)
            self.unplaced = {}

    @contextlib.contextmanager
    def undoing_draws(self) -> Iterator[None]:
        before = self.generator_states()
        try:
            yield
        finally:
            self.restore(before)


def variables_of_dataset(dataset: Any, collate_fn: Any, is_stream: bool = False) -> Variables:
    """What reading a dataset in Python may change. `Stream` handles a stream's own state."""
    variables = Variables.of({"dataset": dataset, "collate_fn": collate_fn}, GLOBAL_NAMES)
    if has_state(dataset) and not is_stream:
        variables.stateful["state dataset"] = dataset
    # Only a plain int counts. Hugging Face keeps its epoch in shared memory, where a worker must
    # not set it.
    if isinstance(inspect.getattr_static(dataset, "epoch", None), int):
        variables.epoch_holders["epoch dataset"] = dataset
    return variables
