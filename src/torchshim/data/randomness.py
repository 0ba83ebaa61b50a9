"""Decides when a loaded state may set the global generators, which loaders and the loop share."""

from __future__ import annotations

import weakref
from typing import Any

from torchshim.data.encoding import checksum
from torchshim.data.generators import GLOBAL_NAMES, was_seeded_since
from torchshim.data.variables import Snapshot, Variables, only, only_generators

# The loaders that have loaded a state and not yet begun a pass. Only the first to begin one sets
# the global generators again, so that a second loader cannot undo the draws of the first.
_waiting = weakref.WeakSet["Randomness"]()


def saved_randomness(rank: int, now: Snapshot) -> dict[str, Any]:
    return {
        "rank": rank,
        "now": now,
        "later": [],  # the global generators after each batch that a framework had read ahead
        "origins": {},  # checksums of the generators' states as the run's first pass began
        "quiet": False,  # nothing was drawn between the latest pause and the pass after it
        "synchronized": [],  # the generators that a framework makes equal on all ranks
    }


class Randomness:
    """What a loader has observed about the program's use of random generators."""

    def __init__(self, variables: Variables) -> None:
        self.variables = variables
        self._origins: dict[str, int] = {}
        self._is_quiet = False
        self._restored: set[str] = set()  # the generators that took a loaded state's values
        self.note_pause()

    def global_states(self) -> Snapshot:
        return self.variables.generator_states(only(self.variables.generators, *GLOBAL_NAMES))

    def _checksums(self) -> dict[str, int]:
        return {name: checksum(state) for name, state in self.variables.generator_states().items()}

    def note_pause(self) -> None:
        """Notes a moment between passes at which a state was, or could have been, saved."""
        self._at_pause: Snapshot | None = self.global_states()

    def note_new_pass(self) -> None:
        self.variables.follow_cuda()
        self._is_quiet, self._at_pause = self.global_states() == self._at_pause, None
        self._origins = self._origins or self._checksums()

    def saved(self, rank: int) -> dict[str, Any]:
        observed = {"origins": self._origins, "quiet": self._is_quiet}
        return saved_randomness(rank, self.variables.snapshot()) | observed

    def load(self, saved: dict[str, Any], rank: int) -> None:
        """Restores this rank's state. Another rank's generators are left for `resume`.

        The program may still seed its own, and only then is it known whether the seeds agree.
        """
        is_own = saved["rank"] == rank
        self.variables.start_cuda_for(saved["now"])
        self.variables.restore(saved["now"] if is_own else only(saved["now"], "epoch"))
        self._origins = (is_own and saved["origins"]) or self._origins
        self._is_quiet, self._at_pause = saved["quiet"], None
        _waiting.add(self)

    def resume(
        self, saved: dict[str, Any], rank: int, is_same_pass: bool, is_after_a_peek: bool
    ) -> set[str]:
        """Sets the generators for the first pass after `load`. Returns the names of those restored.

        Draws since `load` count as the program's set-up and are undone. The exception is a new pass
        in a run that was not seen to be "quiet" between passes, since the saved run may have made
        the same draws.
        """
        self.variables.follow_cuda()
        now, generators = only_generators(saved["now"]), self.variables.generators
        is_first = self in _waiting or is_after_a_peek
        if only(now, *GLOBAL_NAMES):
            _waiting.clear()
        is_borrowed = saved["rank"] != rank and not is_after_a_peek
        if not is_after_a_peek:
            self._restored = self._seeded_alike(saved) if is_borrowed else set(now)
        usable = {name: now[name] for name in self._restored & now.keys() & generators.keys()}
        shared = only(usable, *GLOBAL_NAMES)
        is_set_up = is_same_pass or (
            saved["quiet"] and not any(was_seeded_since(generators[n], shared[n]) for n in shared)
        )
        again = set(saved["synchronized"])
        again.update(shared if is_set_up and is_first else ())
        again.update(only(usable, "generator") if is_same_pass or is_after_a_peek else ())
        self.variables.restore({k: v for k, v in usable.items() if is_borrowed or k in again})
        return self._restored

    def _seeded_alike(self, saved: dict[str, Any]) -> set[str]:
        """The generators that this rank and the saving rank seed alike."""
        ours = self._checksums()
        self._origins = self._origins or ours
        alike = {
            name for name, check in self._origins.items() if check == saved["origins"].get(name)
        }
        # The program may have restored them itself.
        for moment in (only_generators(saved["now"]), *saved["later"]):
            alike.update(
                name for name, state in moment.items() if checksum(state) == ours.get(name)
            )
        return alike | set(saved["synchronized"])
