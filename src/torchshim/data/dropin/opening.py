"""Opening a pass over a `DataLoader`: a new one, or the one that a state was saved in."""

from __future__ import annotations

from typing import Any

from torchshim.data.cursor import Progress
from torchshim.data.dropin import readers
from torchshim.data.dropin.epochs import Epochs
from torchshim.data.dropin.gathering import Gathering
from torchshim.data.dropin.inspection import Inspection
from torchshim.data.dropin.known_order import KnownOrder, is_known
from torchshim.data.dropin.order import CheckedOrder, ElasticOrder, Mark, Order
from torchshim.data.dropin.readers import Reader, Start
from torchshim.data.dropin.saved import Saved
from torchshim.data.dropin.streams import forget_loaded_state
from torchshim.data.dropin.torch_iterators import (
    drop_kept_iterator,
    has_own_iterator,
    seed_generator_of,
)
from torchshim.data.dropin.worker import stream_mark_in
from torchshim.data.variables import Variables, only, only_generators


def _another_ranks(cause: str) -> ValueError:
    return ValueError(
        f"the state is another rank's, and {cause}, so resuming would miss or repeat rows. Save "
        f"and load each rank's own state, as torch.distributed.checkpoint does"
    )


class Opener:
    def __init__(
        self, loader: Any, inspection: Inspection, epochs: Epochs, gathering: Gathering | None
    ) -> None:
        self._loader, self._inspection = loader, inspection
        self._epochs, self._gathering = epochs, gathering

    def _new_order(self) -> Order:
        seen = self._inspection
        arguments = seen.index_sampler, seen.order_variables, self._epochs, seen.is_native
        if seen.our_sampler is not None:
            return ElasticOrder(seen.our_sampler, *arguments)
        if seen.is_stream:
            return Order(*arguments)
        return (KnownOrder if is_known(seen.index_sampler) else CheckedOrder)(*arguments)

    def _new_reader(self, order: Order, start: Start) -> Reader:
        loader, seen = self._loader, self._inspection
        if has_own_iterator(loader):
            return readers.SubclassReader(loader, order, start)
        if seen.workers:
            return readers.WorkerReader(loader, order, start)
        if seen.is_stream:
            return readers.StreamReader(loader, order, start)
        return readers.IndexReader(loader, order, start, self._gathering, seen.variables)

    def open(self) -> Reader:
        return self._new_reader(self._new_order(), Start({}))

    def _usable_mark(self, saved: Saved, restored: set[str]) -> Mark:
        """Another rank's workers are of use only if they were seeded as this rank's."""
        seen, mark = self._inspection, saved.reader
        if saved.randomness["rank"] == seen.rank:
            return mark
        if seen.workers and seen.variables.name_of(seed_generator_of(self._loader)) not in restored:
            return {"is_kept": mark.get("is_kept")}
        mark = {key: value for key, value in mark.items() if key != "stream"}
        workers = [] if seen.is_stream else list(map(only_generators, mark.get("workers", ())))
        return mark | {"workers": workers}

    def open_after(self, saved: Saved, restored: set[str]) -> Reader:
        """A new pass, in which persistent workers and streams go on from the saved one."""
        loader, seen, mark = self._loader, self._inspection, self._usable_mark(saved, restored)
        drop_kept_iterator(loader)
        order = self._new_order()
        if isinstance(order, CheckedOrder):
            if saved.is_under_way or saved.is_left:
                seen.order_variables.restore(only(saved.randomness["now"], "state sampler"))
            order.may_be_spent = bool(seen.order_variables.stateful)
        if not (loader.persistent_workers and mark.get("is_kept")):
            mark = {} if seen.workers else mark | {"seeding": None}
        elif saved.order is not None and seen.workers and not has_own_iterator(loader):
            self._finish_saved_pass(saved, restored)
            mark = {}
        elif mark.get("seeding"):
            order.open()  # only once, as torch does for workers that it has kept
            order.is_open_for_good = True
        return self._new_reader(order, Start(mark, False, saved.is_under_way))

    def _finish_saved_pass(self, saved: Saved, restored: set[str]) -> None:
        """Its workers would have done the tasks that they had been given."""
        epochs = Variables(epoch_holders=self._inspection.variables.epoch_holders)
        self._epochs.settle()
        named = epochs.snapshot()
        if self._inspection.our_sampler is None:
            readers.finish_workers_tasks(self.reopen(saved, restored, Progress()).iterator)
        else:
            start = Start(self._usable_mark(saved, restored))
            (order := Order((), Variables(), Epochs(), False)).open()
            order.waiting = dict(enumerate((each, 0) for each in saved.reader.get("tasks", ())))
            order.is_open_for_good = True
            readers.finish_workers_tasks(
                self._new_reader(order, start._replace(is_same_pass=True)).iterator
            )
        epochs.restore(named)
        self._epochs.claim()

    def _require_no_other_randomness(self, saved: Saved, order: Mark, restored: set[str]) -> None:
        seen, uses = self._inspection, set(order["uses"])
        uses.update(saved.reader.get("stream", {}).get("uses", ()))
        streams = map(stream_mark_in, saved.reader.get("workers", ()))
        if any(stream.get("uses") for stream in streams):
            uses.add(seen.variables.name_of(seed_generator_of(self._loader)))
        if uses - restored:
            raise _another_ranks("its order comes from a generator that this rank seeds otherwise")
        if seen.order_variables.stateful and seen.samplers_rank is None and "checks" in order:
            if any(
                type(each).__module__ != "torchshim.data.samplers"
                for each in seen.order_variables.stateful.values()
            ):
                raise _another_ranks("its sampler has a state of its own")
        pending = order["pending"]
        if not seen.is_stream and pending and pending[-1] - pending[0] >= len(pending):
            raise _another_ranks("its workers gave their batches out of order")

    def reopen(self, saved: Saved, restored: set[str], progress: Progress) -> Reader:
        """The saved pass, from the first batch that the user had not had."""
        loader, seen, order = self._loader, self._inspection, self._new_order()
        mark = saved.order or {"opened": {}, "first": {}, "drawn": 0, "pending": [], "uses": []}
        now, is_own = saved.randomness["now"], saved.randomness["rank"] == seen.rank
        if not is_own and seen.our_sampler is None:
            self._require_no_other_randomness(saved, mark, restored)
        start = Start(self._usable_mark(saved, restored), is_same_pass=True)
        drop_kept_iterator(loader)
        # A stream's own state decides about its generators, which it may take up only later.
        has_state = start.mark.get("stream", {}).get("anchor") is not None
        generators = seen.variables.generators.items()
        kept = {
            k: v for k, v in generators if not (has_state and k.startswith("generator dataset"))
        }
        has_marks = "stream" in start.mark or start.mark.get("workers")
        with Variables(kept).undoing_draws():
            if seen.is_stream:
                forget_loaded_state(seen.dataset)
            if seen.is_stream or (
                seen.workers and has_own_iterator(loader) and saved.place is None
            ):
                reader = self._read_again(
                    order, mark, start, progress, 0 if has_marks else saved.batches
                )
                progress.fetched = saved.batches
            else:
                order.resume(mark, now, is_own)
                progress.fetched = order.drawn - len(order.waiting)
                reader = self._new_reader(order, start)
        seen.variables.restore(only(now, "epoch") if saved.next_epoch is None else {})
        order.note_epoch()
        return reader

    def _read_again(
        self, order: Order, mark: Mark, start: Start, progress: Progress, batches: int
    ) -> Reader:
        """Opens the pass as the saved one was opened, and drops its first batches."""
        order.reopen(mark)
        reader = self._new_reader(order, start)
        if batches:
            order.variables.restore(mark["first"])
        while progress.fetched < batches:
            try:
                reader.read(progress, [])
            except StopIteration:
                break
            except Exception:
                if not progress.failed:
                    raise
        progress.failed = 0
        return reader
