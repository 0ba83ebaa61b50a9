"""How findings name the parts of a step, and what they advise for each."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from torchshim.ddp.diagnosing.matrices import Matrix
from torchshim.ddp.diagnosing.timings import Timings


class Phase(NamedTuple):
    name: str  # as in `Finding.phase`
    where: str
    advice: str
    part: str  # as in `SHARES`


_BUSY_DEVICE = "a busy or throttled device"
PHASES = {
    "data": Phase(
        "input",
        "waiting for data",
        "Look at the loader: num_workers, persistent_workers, the storage, and the work done for "
        "each sample.",
        "data",
    ),
    "other": Phase(
        "input",
        "outside the model",
        "Look at what the loop does outside the loader, the model and the optimizer, such as "
        "preparing batches, logging or saving checkpoints.",
        "other",
    ),
    "optimizer": Phase(
        "optimizer",
        "in the optimizer",
        "Look at optimizer.step() and its hooks.",
        "optimizer",
    ),
    "evaluation": Phase(
        "evaluation",
        "in evaluation",
        "Evaluate less often, or on fewer batches.",
        "evaluation",
    ),
    "forward": Phase(
        "forward",
        "in the forward pass",
        "Look for larger batches, longer sequences, recompilation, validation without no_grad, or "
        f"{_BUSY_DEVICE}.",
        "forward",
    ),
    "backward": Phase(
        "backward",
        "in the backward pass",
        f"Look at any gradient hooks, or for {_BUSY_DEVICE}.",
        "backward",
    ),
    "wait": Phase(
        "wait",
        "in communication",
        "Look at the network between the hosts, and at other traffic on it.",
        "wait",
    ),
}
_UNSPLIT = Phase(
    "input",
    "between steps",
    "These records cannot tell data loading from the optimizer, evaluation or micro-steps under "
    "no_sync, which may be as it should be: `torchshim record` can.",
    "other",
)


def phase_named(timings: Timings, name: str) -> Phase:
    return _UNSPLIT if name == "other" and not timings.is_timeline else PHASES[name]


def worst_phase(timings: Timings, excess: dict[str, Matrix]) -> Phase | None:
    """The phase with the most excess. None if it is another model's, which then has the finding."""
    worst = max(excess, key=lambda name: float(np.nansum(excess[name])))
    return phase_named(timings, worst) if worst in PHASES else None
