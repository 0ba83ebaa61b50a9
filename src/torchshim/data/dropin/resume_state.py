"""What a `DataLoader`'s state holds."""

from __future__ import annotations

import dataclasses
from typing import Any

from torchshim.data.dropin.order import Mark
from torchshim.data.variables import Snapshot


@dataclasses.dataclass
class ResumeState:
    randomness: dict[str, Any]  # as `Randomness.saved` gives it
    order: Mark | None = None  # of the pass, unless that has come to its end
    reader: Mark = dataclasses.field(default_factory=dict)
    batches: int = 0  # that the user has had of that pass
    is_left: bool = False  # the loop left that pass early and will not continue it
    epoch: int | None = None  # of the latest pass, if a sampler or the dataset has one
    next_epoch: int | None = None  # the epoch that was set after that pass began, if any
    part_length: int = 0  # batches in the previous pass, if that was left early
    splits: list[dict[str, int]] = dataclasses.field(default_factory=lambda: [{}])
    # The changed attributes of samplers without a `state_dict`. Inside a pass, `order` has them.
    attributes: list[dict[str, str]] | None = None
    place: tuple[int, int] | None = None  # (epoch, position), only with a torchshim sampler

    @property
    def is_under_way(self) -> bool:
        return self.order is not None and not self.is_left


def replayed_order(opened: Snapshot, first: Snapshot, batches: int, drawn: int) -> Mark:
    """The order's mark for a state that has only counts, so that it is replayed from the start."""
    pending = range(batches, drawn)
    return {"opened": opened, "first": first, "drawn": drawn, "pending": pending, "uses": []}
