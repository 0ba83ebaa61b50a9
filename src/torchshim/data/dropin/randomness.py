"""What decides a pass's order apart from the samplers' settings: their epochs and generators."""

from __future__ import annotations

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from torchshim.data.dropin.known_samplers import is_stock, is_stock_batching, needs_no_generator

_INNER_SAMPLERS = "sampler", "_sampler", "batch_sampler", "_batch_sampler"
_GENERATORS = torch.Generator, random.Random, np.random.RandomState, np.random.Generator


class Snapshot(NamedTuple):
    """JSON can hold it, given a way to write NumPy's arrays."""

    epochs: list[int | None]
    own: list[Any]  # the states of the loader's and the samplers' generators
    shared: list[Any]  # the states of the process's


def _attributes(value: object) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


def samplers_in(outermost: object) -> list[Any]:
    found = [outermost]
    for sampler in found:
        attributes = _attributes(sampler)
        inner = [attributes.get(name) for name in _INNER_SAMPLERS]
        inner.append(_attributes(attributes.get("dataset")).get("_sampler"))  # as Lightning wraps
        for other in inner:
            if other is not None and all(other is not known for known in found):
                found.append(other)
    return found


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes().hex()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    else:
        generator.set_state(state)


def _set_states(generators: list[Any], states: list[Any]) -> None:
    for generator, state in zip(generators, states, strict=False):
        _set_state(generator, state)


def _spare(generator: Any) -> Any:
    """A generator of the same kind, to try a state on."""
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device)
    if generator is np.random:
        return np.random.RandomState(copy.deepcopy(np.random.get_bit_generator()))
    return random.Random() if generator is random else copy.deepcopy(generator)


def _state_if_any(sampler: Any) -> Any:
    """Torch never asks a sampler for its state, so one that has none yet must not stop a loop."""
    try:
        return copy.deepcopy(sampler.state_dict())
    except Exception:
        return None


def _epoch_of(sampler: object) -> int | None:
    epoch = getattr(sampler, "epoch", None)
    return int(epoch) if isinstance(epoch, (int, np.integer)) else None


class Randomness:
    """`is_stream` says that the dataset decides the order itself."""

    def __init__(self, index_sampler: Any, generator: Any, is_stream: bool) -> None:
        self.samplers = samplers_in(index_sampler)
        innermost = index_sampler.sampler if is_stock_batching(index_sampler) else index_sampler
        self.is_stock = is_stock(innermost) and not is_stream
        self.is_random = is_stream or not needs_no_generator(innermost)
        candidates = [generator, *(v for s in self.samplers for v in _attributes(s).values())]
        own = {id(each): each for each in candidates if type(each) in _GENERATORS}
        self.names_default_generator = own.pop(id(torch.default_generator), None) is not None
        self._own = list(own.values())
        self._shared = [torch.default_generator, *(() if self.is_stock else (random, np.random))]
        self._with_state = [
            sampler
            for sampler in self.samplers
            if hasattr(type(sampler), "state_dict") and hasattr(type(sampler), "load_state_dict")
        ]
        self._with_epoch = [sampler for sampler in self.samplers if _epoch_of(sampler) is not None]

    @property
    def epoch(self) -> int | None:
        return _epoch_of(self._with_epoch[0]) if self._with_epoch else None

    def snapshot(self) -> Snapshot:
        return Snapshot(
            list(map(_epoch_of, self.samplers)),
            list(map(_state_of, self._own)),
            list(map(_state_of, self._shared)),
        )

    def require_restorable(self, snapshot: Snapshot) -> None:
        """Raises ValueError now for what would otherwise fail halfway, or in the next pass."""
        if not all(isinstance(part, list) for part in snapshot):
            raise ValueError("the state is damaged: its epochs and generators must be lists")
        for sampler, epoch in zip(self.samplers, snapshot.epochs, strict=False):
            can_have_one = any(hasattr(sampler, n) for n in ("set_epoch", "epoch", "__dict__"))
            if epoch is not None and not (type(epoch) is int and can_have_one):
                name = type(sampler).__name__
                raise ValueError(f"the state is damaged: {epoch!r} cannot be the epoch of a {name}")
        try:
            _set_states(list(map(_spare, self._own)), snapshot.own)
            _set_states(list(map(_spare, self._shared)), snapshot.shared)
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"the state does not fit this loader's generators: {error}") from None

    def restore_own(self, snapshot: Snapshot) -> None:
        for sampler, epoch in zip(self.samplers, snapshot.epochs, strict=False):
            if epoch is not None and epoch != _epoch_of(sampler):
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
                else:
                    sampler.epoch = epoch
        _set_states(self._own, snapshot.own)

    def restore(self, snapshot: Snapshot) -> None:
        self.restore_own(snapshot)
        _set_states(self._shared, snapshot.shared)

    @contextlib.contextmanager
    def borrowing(self, shared: list[Any]) -> Iterator[None]:
        """Gives the process's generators these states for a while."""
        before = list(map(_state_of, self._shared))
        try:
            _set_states(self._shared, shared)
            yield
        finally:
            _set_states(self._shared, before)

    @contextlib.contextmanager
    def undoing_draws(self) -> Iterator[None]:
        before = self.snapshot()
        try:
            yield
        finally:
            _set_states(self._own, before.own)
            _set_states(self._shared, before.shared)

    def sampler_states(self) -> list[Any]:
        """Of those samplers that save a state themselves."""
        return list(map(_state_if_any, self._with_state))

    def load_sampler_states(self, states: list[Any]) -> None:
        for sampler, state in zip(self._with_state, states, strict=False):
            if state is not None:
                sampler.load_state_dict(copy.deepcopy(state))
