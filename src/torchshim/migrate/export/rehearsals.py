"""Runs an exported method again at fixed sizes, on tensors without values.

That shows what the model does at a size on both sides of every branch on values, which no run on
real inputs could.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torchshim._common.trees import map_leaves
from torchshim.migrate.export import state
from torchshim.migrate.export.blame import is_operator_error
from torchshim.migrate.export.branch import ModelRaises
from torchshim.migrate.export.dynamic_sizes import Rejection
from torchshim.migrate.export.internals import torch_symbols
from torchshim.migrate.export.refusal import NotExportable, named, refusal
from torchshim.migrate.export.run import Run
from torchshim.migrate.export.transcript import Point

_MOST_GUARDS = 12  # Each takes a rehearsal.


class SmallSizes(NamedTuple):
    """What the program must reject, and the points at which it should give a result."""

    rejections: list[Rejection]
    trials: list[tuple[Rejection, Point]]


def _is_rejection(error: NotExportable | None) -> bool:
    """Whether the error is the model's own, and not a limit of export."""
    cause = error.__cause__ if error else None
    return is_operator_error(cause) or isinstance(cause, ModelRaises)


class Rehearsals:
    """Rehearses a finished `run`. `start` creates a new `Run` for arguments; `call` executes it."""

    def __init__(
        self,
        model: torch.nn.Module,
        run: Run,
        start: Callable[[dict[str, Any]], Run],
        call: Callable[[Run], object],
    ) -> None:
        self._model, self.run, self._start, self._call = model, run, start, call

    def _at(self, point: Point) -> tuple[Run, NotExportable | None]:
        slots, stand_ins = state.slots_below(self._model), dict[int, torch.Tensor]()

        def stand_in(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor) or leaf.layout != torch.strided:
                return leaf
            if id(leaf) not in stand_ins and not leaf.is_quantized:
                stand_ins[id(leaf)] = torch.empty(leaf.shape, dtype=leaf.dtype, device=leaf.device)
            return stand_ins.get(id(leaf), leaf)

        try:
            with torch_symbols.new_fake_mode():
                for slot in slots:
                    slot.set(map_leaves(stand_in, slot.value))
                run = self._start(self.run.sizes.arguments_at(point))
                self._call(run)
        except NotExportable as error:
            return run, error
        finally:
            for slot in slots:
                slot.set(slot.before.value)
        return run, None

    def small_sizes(self, known: Sequence[Rejection] = ()) -> SmallSizes:
        """Finds the sizes below 2 at which the model does what the program does not."""
        found = SmallSizes([], [])
        for rejection, point in self.run.sizes.small_points():
            if any(set(each.sizes) <= set(rejection.sizes) for each in (*known, *found.rejections)):
                continue
            run, error = self._at(point)
            if entry := self.run.transcript.departure(run.transcript, point):
                found.rejections.append(rejection._replace(place=entry.place))
            elif error is None:
                found.trials.append((rejection, point))
            elif not _is_rejection(error):
                found.rejections.append(rejection._replace(place=run.place))
        return found

    def edges(self) -> list[dict[str, int]]:
        """The sizes from `DynamicSizes.edges` that the model accepts."""
        found = []
        for values in self.run.sizes.edges()[:_MOST_GUARDS]:
            if not _is_rejection(self._at(self.run.sizes.point_of(values))[1]):
                found.append(values)
        return found

    def require_right_at(self, edges: Sequence[dict[str, int]]) -> list[Point]:
        """Raises if the program accepts one of these and departs from the model there."""
        points = list(filter(self.run.sizes.is_accepted, map(self.run.sizes.point_of, edges)))
        for point in points:
            run, error = self._at(point)
            if error or self.run.transcript.departure(run.transcript, point):
                raise error or refusal("it needs to know whether a size is 1")
        return points

    def notes_on_guards(self) -> Iterator[str]:
        """A sentence for each of torch's guards that rules out sizes that the model accepts."""
        explained, failed = list[Point](), list[Point]()
        for number, condition, point in self.run.sizes.excluded_points(explained):
            if len(explained) + len(failed) == _MOST_GUARDS:
                return
            if point in failed:
                continue
            if _is_rejection(self._at(point)[1]):
                failed.append(point)
                continue
            explained.append(point)
            places = self.run.guard_places
            cause = named(places[number] if number < len(places) else None)
            yield f"the program rejects inputs unless {condition}, because of {cause}"
