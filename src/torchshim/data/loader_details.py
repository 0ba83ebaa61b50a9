"""The parts of a `make_data_loader` state other than its position: splits and generators."""

from __future__ import annotations

from typing import Any

from torchshim.data.batch_iterator import Transform
from torchshim.data.cursor import Place, Progress
from torchshim.data.generators import GLOBAL_NAMES
from torchshim.data.python_dataset import PythonDataset
from torchshim.data.randomness import Randomness
from torchshim.data.ranks import this_rank
from torchshim.data.samplers import Sampler
from torchshim.data.sources import Reading, Source
from torchshim.data.splits import Splits
from torchshim.data.variables import Snapshot, Variables, variables_of_dataset


def _rank_of(sampler: Sampler) -> int:
    return this_rank(sampler.rank if sampler.num_replicas > 1 else None)


class LoaderDetails:
    def __init__(self, source: Source, reading: Reading, transform: Transform | None) -> None:
        self._source, self._collate_fn, self._transform = source, reading.collate_fn, transform
        self._splits = Splits({"dataset": source.dataset})
        self.randomness = Randomness(self._variables())
        self._loaded: dict[str, Any] | None = None
        self._passes_since_load = 0
        self.keeps_history = False

    def _variables(self) -> Variables:
        variables = Variables()
        if self._transform is not None:
            variables = Variables.of({"transform": self._transform}, GLOBAL_NAMES)
        if isinstance(self._source.native, PythonDataset):
            variables |= variables_of_dataset(self._source.dataset, self._collate_fn)
        return variables

    def follow(self, source: Source) -> None:
        self._source = source
        self._splits.refresh({"dataset": source.dataset})
        self.randomness.variables = self._variables()

    def saved(self, sampler: Sampler, place: Place, earlier: Snapshot | None) -> dict[str, Any]:
        """The details to store. They are empty if the position alone decides all later batches."""
        details = {"splits": self._splits.saved(), "part_length": sampler._cursor.part_length}
        details = {key: value for key, value in details.items() if value not in (0, [{}])}
        if "splits" in details and sampler.num_replicas == 1:
            details["rank"] = _rank_of(sampler)  # each rank may have a split of its own
        if self.randomness.variables.generators:
            self.randomness.variables.find_generators()
            details |= self.randomness.saved(_rank_of(sampler))
            details["now"] = earlier or details["now"]
            if not place.position:
                self.randomness.note_pause()
        return details

    def load(self, details: dict[str, Any], sampler: Sampler) -> None:
        dataset = self._source.dataset
        if sampler.num_replicas > 1 or details.get("rank") in (None, _rank_of(sampler)):
            self._splits.require_same(details.get("splits", []), {"dataset": dataset})
        if "now" in details:
            self.randomness.variables = variables = self._variables()
            variables.require_restorable(details["now"])
            self.randomness.load(details, _rank_of(sampler))
            variables.make_missing_generators(lambda: dataset[0])
        self._loaded, self._passes_since_load = details if "now" in details else None, 0

    def begin_pass(self, sampler: Sampler, previous: Progress | None) -> None:
        loaded, self._passes_since_load = self._loaded, self._passes_since_load + 1
        span = previous.span if previous and previous.handed <= 1 else None
        is_after_a_peek = span is not None and span.start == sampler._next_start()
        if loaded and (
            self._passes_since_load == 1 or (self._passes_since_load == 2 and is_after_a_peek)
        ):
            is_same_pass = sampler._next_start().position > 0
            self.randomness.resume(loaded, _rank_of(sampler), is_same_pass, is_after_a_peek)
        else:
            self.randomness.note_new_pass()
