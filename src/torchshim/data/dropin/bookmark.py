"""Where a `DataLoader` stands, and how its next pass begins once a state is loaded."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from torchshim._frames import user_stacklevel
from torchshim._workarounds.frameworks import batches_in_lightnings_epoch
from torchshim.data.dropin.order import Order, Orders
from torchshim.data.dropin.passes import LoaderPass, Open
from torchshim.data.dropin.randomness import Randomness
from torchshim.data.dropin.replay import checks_of, draw_again, read_again
from torchshim.data.dropin.saved import Saved, from_state, to_state
from torchshim.data.dropin.torch_iterators import index_sampler_of, is_stream

_BATCHING = "batch_size", "drop_last", "num_replicas"
_SHUFFLING = "seed", "shuffle", "replacement"  # which a user's sampler may change as it goes


def _rank_key(randomness: Randomness) -> int | None:
    """None if the order is the same whatever the generators' states."""
    if not randomness.is_random:
        return None
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def randomness_of(loader: Any) -> Randomness:
    return Randomness(index_sampler_of(loader), loader.generator, is_stream(loader))


def _settings(loader: Any, randomness: Randomness) -> dict[str, Any]:
    """What a count of batches means nothing without."""
    has_rows = hasattr(loader.dataset, "__len__") and not is_stream(loader)
    settings = {
        "rows": len(loader.dataset) if has_rows else None,
        "samplers": [type(sampler).__name__ for sampler in randomness.samplers],
    }
    for sampler in reversed(randomness.samplers):
        for name in _BATCHING + _SHUFFLING if randomness.is_stock else _BATCHING:
            if type(value := getattr(sampler, name, None)) in (int, bool):
                settings[name] = value
    return settings


def _has_had_all(order: Order) -> bool:
    with contextlib.suppress(TypeError):  # a sampler need not have a length
        return order.handed >= len(order)
    return False


class Bookmark:
    """The place of a loader's latest pass, or one that was loaded for the next."""

    def __init__(self) -> None:
        self._orders = Orders()
        self._resumed: tuple[Order, Saved] | None = None
        self._loaded: Saved | None = None
        self._shared_at_load: list[Any] = []

    def loaded_state(self, loader: Any) -> dict[str, Any] | None:
        return None if self._loaded is None else self.state_dict(loader)

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None and self._loaded.under_way

    def state_dict(self, loader: Any) -> dict[str, Any]:
        randomness = randomness_of(loader)
        saved = self._loaded or self._current(loader, randomness)
        return to_state(saved, _settings(loader, randomness), _rank_key(randomness))

    def _current(self, loader: Any, randomness: Randomness) -> Saved:
        order = self._orders.current()
        now, states = randomness.snapshot(), randomness.sampler_states()
        # A loop over zip() drops its pass after the last batch, without asking for another. Where
        # there is an epoch, the one that the resumed loop names settles whether the pass is over.
        is_dropped = order is not None and not order.iterating and order.epoch is None
        if order is None or order.finished or (is_dropped and _has_had_all(order)):
            return Saved(False, 0, 0, randomness.epoch, [now] * 3, [None, None], [states] * 2)
        return Saved(
            True,
            order.handed,
            order.handed if is_stream(loader) else order.drawn + order.exhausted,
            order.epoch,
            [order.at_opening, order.at_first_draw or now, now],
            checks_of(order),
            [order.sampler_states, states],
        )

    def load_state_dict(self, loader: Any, state: Mapping[str, Any]) -> None:
        randomness, limit = randomness_of(loader), batches_in_lightnings_epoch(loader)
        by_lightning = limit is not None
        if by_lightning and is_stream(loader):
            return  # a stream may resume by itself, and Lightning reads ahead of its checkpoint
        try:
            saved = from_state(state, _settings(loader, randomness), _rank_key(randomness))
            for snapshot in saved.snapshots:
                randomness.require_restorable(snapshot)
        except ValueError as error:
            if not by_lightning:
                raise
            # With torch's loader, Lightning goes on with other ranks or another batch size.
            message = f"{error}, so the epoch starts again from its first batch"
            warnings.warn(message, stacklevel=user_stacklevel())
            return
        if limit is not None and saved.batches >= limit:
            # Lightning counts batches itself, and goes straight on to the next epoch.
            saved = saved._replace(under_way=False, batches=0, drawn=0)
        randomness.restore_own(saved.snapshots[-1])
        if not saved.drawn:
            randomness.load_sampler_states(saved.sampler_states[-1])
        self._loaded, self._orders, self._resumed = saved, Orders(), None
        self._shared_at_load = randomness.snapshot().shared[:1]

    def begin(self, loader: Any, order: Order, open_pass: Open) -> LoaderPass | Open:
        """A loaded state is used at the first batch, as `set_epoch` may come after `iter()`."""
        saved = self._loaded or self._only_peeked_at()
        if saved is None:
            return self._start(loader, order, open_pass)
        is_reseeded = order.randomness.snapshot().shared[:1] != self._shared_at_load
        if is_reseeded and not saved.under_way:
            return self._start(loader, order, open_pass)
        return functools.partial(self._resume, loader, order, open_pass, saved, is_reseeded)

    def _only_peeked_at(self) -> Saved | None:
        """A look at one batch between loading a state and the loop does not use the state up."""
        if self._resumed is None:
            return None
        (order, saved), self._resumed = self._resumed, None
        is_peek = order.handed == saved.batches + 1 and not (order.finished or _has_had_all(order))
        return saved if is_peek else None

    def _start(self, loader: Any, order: Order, open_pass: Open) -> LoaderPass:
        before = order.randomness.snapshot() if is_stream(loader) else None
        batches = open_pass()
        order.at_opening = before or order.at_opening  # a stream depends on the workers' seeds
        self._orders.add(order)
        self._loaded = None
        return batches

    def _resume(
        self, loader: Any, order: Order, open_pass: Open, saved: Saved, is_reseeded: bool
    ) -> LoaderPass:
        randomness = order.randomness
        start = functools.partial(self._start, loader, order, open_pass)
        epoch = randomness.epoch
        if epoch is not None and saved.epoch is not None and epoch > saved.epoch:
            return start()
        if saved.drawn:
            self._resumed = (order, saved) if saved is self._loaded else None
            with randomness.undoing_draws():
                if is_stream(loader):
                    return read_again(order, saved, start)
                draw_again(loader, order, saved)
                return start()
        # No order was drawn yet. It comes from torch's global generator as the state has it,
        # unless the program has taken charge of that by seeding or restoring it.
        shared = saved.snapshots[-1].shared
        borrows = not (is_reseeded or saved.is_borrowed) and shared[:1] != self._shared_at_load
        with randomness.borrowing(shared) if borrows and shared else contextlib.nullcontext():
            if saved.under_way:
                with randomness.undoing_draws():
                    randomness.restore(saved.snapshots[0])
                    batches = start()
            else:
                batches = start()
            order.draw_until(1)
        return batches
