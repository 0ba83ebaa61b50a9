"""Opening a pass over a `DataLoader`: a new one, or the one that a state was saved in."""

from __future__ import annotations

import contextlib
from typing import Any

from torchshim.data.cursor import Progress
from torchshim.data.dropin import other_ranks, readers
from torchshim.data.dropin.chunked_samplers import chunked
from torchshim.data.dropin.epochs import Epochs
from torchshim.data.dropin.hub_streams import forget_loaded_state
from torchshim.data.dropin.inspection import Inspection
from torchshim.data.dropin.known_order import KnownOrder, is_known, torch_draws_as_known
from torchshim.data.dropin.order import CheckedOrder, ElasticOrder, Mark, Order, OrderDiffers
from torchshim.data.dropin.readers import Reader, Start
from torchshim.data.dropin.resume_state import ResumeState, replayed_order
from torchshim.data.dropin.torch_iterators import drop_kept_iterator, has_own_iterator
from torchshim.data.dropin.worker_reader import WorkerReader, finish_workers_tasks
from torchshim.data.gathering import Gathering
from torchshim.data.variables import Variables, only


class Opener:
    """Opens passes. `restored` arguments name the generators that were set from the state."""

    def __init__(
        self, loader: Any, inspection: Inspection, epochs: Epochs, gathering: Gathering
    ) -> None:
        self._loader, self._inspection = loader, inspection
        self._epochs, self._gathering = epochs, gathering

    def _new_order(self) -> Order:
        seen, sampler = self._inspection, self._inspection.index_sampler
        arguments = seen.order_variables, self._epochs, seen.mode.is_inline
        if seen.our_sampler is not None:
            return ElasticOrder(seen.our_sampler, sampler, *arguments)
        if seen.is_stream:
            return Order(sampler, *arguments)
        if is_known(sampler):
            return KnownOrder(sampler, *arguments)
        if (view := chunked(sampler)) is not sampler and torch_draws_as_known():
            sampler = view
        order = CheckedOrder(seen.sampler_attributes, sampler, *arguments)
        order.may_draw_all_along = seen.samplers_may_draw_all_along
        return order

    def _new_reader(self, order: Order, start: Start) -> Reader:
        loader, seen = self._loader, self._inspection
        if has_own_iterator(loader):
            return readers.SubclassReader(loader, order, start)
        if seen.workers:
            return WorkerReader(loader, order, start, seen.mode, self._gathering)
        if seen.is_stream:
            return readers.StreamReader(loader, order, start)
        gathering = self._gathering if seen.mode.is_inline else None
        return readers.IndexReader(loader, order, start, gathering, seen.variables)

    def open(self, previous: Reader | None) -> Reader:
        stream = previous.latest_mark if isinstance(previous, readers.StreamReader) else None
        return self._new_reader(self._new_order(), Start({}, previous_stream=stream))

    def open_after(self, saved: ResumeState, restored: set[str]) -> Reader:
        """Opens the pass after the saved one. Persistent workers and streams carry on from that."""
        loader, seen, order = self._loader, self._inspection, self._new_order()
        mark = other_ranks.usable_mark(saved, seen, restored)
        drop_kept_iterator(loader)
        if isinstance(order, CheckedOrder):
            # Another rank's sampler may hold that rank's rows.
            if saved.randomness["rank"] == seen.rank:
                self._epochs.settle()
                self._restore_samplers(saved)
            order.may_be_spent = bool(seen.order_variables.stateful)
        if not (loader.persistent_workers and mark.get("is_kept")):
            mark = {} if seen.workers else mark | {"seeding": None}
        elif saved.order is not None and seen.workers and not has_own_iterator(loader):
            self._finish_saved_tasks(saved, restored, mark)
            mark = {}
        elif mark.get("seeding"):
            order.open()  # only once, as torch does for workers that it has kept
            order.is_open_for_good = True
        return self._new_reader(order, Start(mark, may_have_ended=saved.is_under_way))

    def _restore_samplers(self, saved: ResumeState) -> None:
        """Puts the user's own samplers in the state in which the saved pass left them."""
        seen, now = self._inspection, saved.randomness["now"]
        if saved.attributes is not None:
            for attributes, changed in zip(seen.sampler_attributes, saved.attributes, strict=False):
                attributes.restore(changed)
        elif saved.order is not None and seen.sampler_attributes:
            before = seen.order_variables.snapshot()
            with contextlib.suppress(OrderDiffers):  # none of that pass's batches is needed
                self._new_order().resume(saved.order, now, is_own=True)
            seen.order_variables.restore(before)
            self._epochs.claim_again()
        if saved.order is not None:
            seen.order_variables.restore(only(now, "state sampler"))

    def _finish_saved_tasks(self, saved: ResumeState, restored: set[str], mark: Mark) -> None:
        """Runs the saved pass's pending tasks, as persistent workers do after the loop leaves."""
        self._epochs.settle()
        holders = Variables(epoch_holders=self._inspection.variables.epoch_holders)
        epochs = holders.snapshot()
        if self._inspection.our_sampler is None:
            reader = self.reopen(saved, restored, Progress())
        else:
            (order := Order((), Variables(), Epochs(), False)).open()
            order.waiting = dict(enumerate((indices, 0) for indices in mark.get("tasks", ())))
            order.is_open_for_good = True
            reader = self._new_reader(order, Start(mark, is_same_pass=True))
        finish_workers_tasks(reader.iterator)
        holders.restore(epochs)
        self._epochs.claim_again()

    def reopen(self, saved: ResumeState, restored: set[str], progress: Progress) -> Reader:
        """Opens the saved pass at the first batch that the user had not received."""
        loader, seen, order = self._loader, self._inspection, self._new_order()
        mark, now = saved.order or replayed_order({}, {}, 0, 0), saved.randomness["now"]
        is_own = saved.randomness["rank"] == seen.rank
        if not is_own and seen.our_sampler is None:
            other_ranks.require_same_order(saved, mark, seen, restored)
        start = Start(other_ranks.usable_mark(saved, seen, restored), is_same_pass=True)
        drop_kept_iterator(loader)
        # Replaying repeats the saved run's draws, so they are undone afterwards. The exception is
        # the generators of a stream with a state, which may apply that state only once it is read.
        has_state = start.mark.get("stream", {}).get("anchor") is not None
        left_alone = only(seen.variables.generators, "generator dataset") if has_state else {}
        undone = {k: v for k, v in seen.variables.generators.items() if k not in left_alone}
        has_unseen_workers = seen.workers and has_own_iterator(loader) and saved.place is None
        with Variables(undone).undoing_draws():
            if "cuda" not in mark["opened"]:  # it may have started during the saved pass
                seen.variables.rewind_cuda_to_its_seed()
            if seen.is_stream or has_unseen_workers:
                reader = self._read_again(order, mark, start, progress, saved.batches)
            else:
                order.resume(mark, now, is_own)
                progress.fetched = order.drawn - len(order.waiting)
                reader = self._new_reader(order, start)
        if saved.next_epoch is None:
            seen.variables.restore(only(now, "epoch"))
        order.note_epoch()
        self._epochs.claim_again()
        return reader

    def _read_again(
        self, order: Order, mark: Mark, start: Start, progress: Progress, batches: int
    ) -> Reader:
        """Reopens the saved pass. If the state has no reader's mark, reads and drops `batches`."""
        if self._inspection.is_stream:
            forget_loaded_state(self._inspection.dataset)
        order.reopen(mark)
        reader = self._new_reader(order, start)
        if "stream" not in start.mark and not start.mark.get("workers"):
            order.variables.restore(mark["first"])
            while progress.fetched < batches:
                try:
                    reader.read(progress, [])
                except StopIteration:
                    break
                except Exception:
                    if not progress.failed:
                        raise
        progress.fetched, progress.failed = batches, 0
        return reader
