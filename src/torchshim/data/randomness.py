"""When a loaded state may set the process's generators, which all loaders and the loop share."""

from __future__ import annotations

import weakref
from typing import Any

from torchshim.data.encoding import checksum
from torchshim.data.generators import GLOBAL_NAMES, was_seeded_since
from torchshim.data.variables import Snapshot, Variables, only, only_generators

# Those that have loaded a state and begun no pass since. Only the first of them to begin one sets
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
    """What a loader has seen of how its program uses the generators."""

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
        self._is_quiet, self._at_pause = self.global_states() == self._at_pause, None
        self._origins = self._origins or self._checksums()

    def saved(self, rank: int) -> dict[str, Any]:
        observed = {"origins": self._origins, "quiet": self._is_quiet}
        return saved_randomness(rank, self.variables.snapshot()) | observed

    def load(self, saved: dict[str, Any], rank: int) -> None:
        """Another rank's generators wait for `resume`, since the program may yet seed its own."""
        is_own = saved["rank"] == rank
        self.variables.restore(saved["now"] if is_own else only(saved["now"], "epoch"))
        self._origins = (is_own and saved["origins"]) or self._origins
        self._is_quiet, self._at_pause = saved["quiet"], None
        _waiting.add(self)

    def resume(
        self, saved: dict[str, Any], rank: int, is_same_pass: bool, is_after_a_peek: bool
    ) -> set[str]:
        """Readies the generators for the first pass after `load`, and returns those that it could.

        Draws since `load` belong to the program's set-up and are undone, unless the saved run may
        have made them too: before a new pass, in a loop that was not seen to be quiet there.
        """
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
        """The generators that the program gives one stream on both ranks, and may rely on that."""
        ours = self._checksums()
        self._origins = self._origins or ours
        alike = {
            name for name, check in self._origins.items() if check == saved["origins"].get(name)
        }
        for moment in (only_generators(saved["now"]), *saved["later"]):  # restored by hand
            alike.update(
                name for name, state in moment.items() if checksum(state) == ours.get(name)
            )
        return alike | set(saved["synchronized"])
