"""Drawing a saved pass's order again, and skipping what was done."""

from __future__ import annotations

import itertools
import warnings
from typing import Any

from torchshim._frames import user_stacklevel
from torchshim.data.dropin.order import Order, as_list
from torchshim.data.dropin.passes import LoaderPass, Open
from torchshim.data.dropin.saved import Saved, check_of


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=user_stacklevel())


def checks_of(order: Order) -> list[int | None]:
    # Torch's samplers are drawn many batches at a time, and their first batch decides the rest.
    latest = None if order.randomness.is_stock else check_of(as_list(order.latest_batch))
    return [check_of(order.first_batch), latest]


def read_again(order: Order, saved: Saved, start: Open) -> LoaderPass:
    _warn(
        f"an IterableDataset is resumed by reading its first {saved.batches:,} batches again. "
        f"Nothing checks that they are the same ones as before"
    )
    order.randomness.restore(saved.snapshots[0])
    batches = start()
    order.randomness.restore(saved.snapshots[1])
    for _ in itertools.islice(batches, saved.batches):
        pass
    return batches


def _starts_as_saved(order: Order, saved: Saved) -> bool:
    order.randomness.restore(saved.snapshots[0])
    iter(order)
    order.randomness.restore(saved.snapshots[1])
    order.draw_until(1)
    return saved.checks[0] in (None, check_of(order.first_batch))


def draw_again(loader: Any, order: Order, saved: Saved) -> None:
    """Leaves `order` at the first batch that the user has not had, or warns."""
    states = saved.sampler_states[0]
    is_same = _starts_as_saved(order, saved)
    # Only now, because a sampler's state may still hold the end of the pass before.
    if states and not is_same:
        order.randomness.load_sampler_states(states)
        is_same = _starts_as_saved(order, saved)
    order.is_open_for_good = True
    if not is_same:
        _warn(
            "the sampler does not give the saved pass's order again, so this pass skips nothing. "
            "Make the loader as it was made then. A sampler of your own may need an `epoch`, or "
            "state_dict() and load_state_dict()"
        )
        return
    if loader.num_workers and not loader.in_order and not loader.native:
        _warn("with in_order=False, a resumed pass may miss or repeat the batches in progress")
    while order.drawn < saved.drawn and not order.exhausted:
        order.run_from(min(order.drawn, saved.batches))
        order.draw_until(order.drawn + 1)
    order.handed = order.taken = saved.batches
    if saved.is_borrowed:
        _warn("the state is another rank's, so it resumes exactly only if all were seeded alike")
    elif saved.checks[1] not in (None, checks_of(order)[1]):
        _warn(
            "the sampler draws from a generator that other code used during the saved pass, so "
            "this pass may miss or repeat rows. Give the sampler a generator of its own"
        )
