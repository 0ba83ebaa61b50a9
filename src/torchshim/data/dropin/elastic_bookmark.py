"""Resuming a `DataLoader` over one of our samplers, with the state that the bound loader has."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torchshim._checks import overrides
from torchshim.data.dropin.known_samplers import is_stock_batching
from torchshim.data.dropin.order import Order, Orders
from torchshim.data.dropin.passes import LoaderPass, Open
from torchshim.data.dropin.torch_iterators import index_sampler_of
from torchshim.data.places import Place, state_at
from torchshim.data.samplers import Sampler


def our_sampler_of(loader: Any) -> Sampler | None:
    batching = index_sampler_of(loader)
    sampler = batching.sampler if is_stock_batching(batching) else batching
    is_ours = isinstance(sampler, Sampler) and not overrides(sampler, Sampler, "__iter__")
    return sampler if is_ours else None


class ElasticBookmark:
    """The sampler knows how far it was read, which is ahead of the user if there are workers."""

    is_loaded = False  # a loaded state goes straight to the sampler

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._orders = Orders()

    def loaded_state(self, loader: Any) -> dict[str, Any] | None:
        return None  # the sampler holds it

    def _place(self, loader: Any) -> Place:
        sampler, order = self._sampler, self._orders.current()
        if order is None or order.start is None:
            return sampler._next_start()
        start, epoch_changes = order.start
        if not order.is_open and epoch_changes != sampler._epoch_changes():
            return sampler._next_start()
        batch_size = getattr(index_sampler_of(loader), "batch_size", 1)
        position = start.position + order.handed * batch_size * sampler.num_replicas
        if order.finished or (order.handed and position >= sampler.size):
            return Place(start.epoch + 1, 0)
        return Place(start.epoch, position)

    def state_dict(self, loader: Any) -> dict[str, Any]:
        return state_at(self._place(loader), self._sampler._order_key())

    def load_state_dict(self, loader: Any, state: Mapping[str, Any]) -> None:
        self._sampler.load_state_dict(state)
        self._orders = Orders()

    def begin(self, loader: Any, order: Order, open_pass: Open) -> LoaderPass | Open:
        order.our_sampler = self._sampler
        self._orders.add(order)
        if not self._sampler._next_start().position:
            return open_pass()
        return functools.partial(self._resume, order, open_pass)

    def _resume(self, order: Order, open_pass: Open) -> LoaderPass:
        if not self._sampler._next_start().position:
            return open_pass()
        with order.randomness.undoing_draws():  # the saved pass has drawn its workers' seed
            return open_pass()
