"""Whether other threads may be using the process's global state."""

from __future__ import annotations

import itertools
import sys

from torchshim._native._bridge import next_thread_number


class SoleThread:
    """Tells whether this thread has been the only one to run Python since `__init__`."""

    def __init__(self) -> None:
        # Python numbers its thread states in sequence, so a gap reveals another thread, even one
        # that has ended, such as a loader's worker.
        self._numbers = [next_thread_number()]
        self._began_alone = len(sys._current_frames()) == 1

    def holds(self) -> bool:
        # C code both takes and stores the number. A Ctrl-C between the two would leave a gap,
        # which would look like another thread.
        self._numbers.extend(itertools.starmap(next_thread_number, [()]))
        first, last = self._numbers[0], self._numbers[-1]
        return self._began_alone and last - first == len(self._numbers) - 1
