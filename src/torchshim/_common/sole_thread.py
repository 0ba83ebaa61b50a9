"""Whether other threads may be using the process's global state."""

from __future__ import annotations

import itertools
import sys

from torchshim._native._bridge import next_thread_number


class SoleThread:
    """Tells whether this thread has been the only one to run Python since it was made."""

    def __init__(self) -> None:
        # The numbers also count threads that have come and gone, such as a loader's workers.
        self._numbers = [next_thread_number()]
        self._began_alone = len(sys._current_frames()) == 1

    def holds(self) -> bool:
        # Taken and stored by C code alone, so Ctrl-C cannot make it look like another thread's.
        self._numbers.extend(itertools.starmap(next_thread_number, [()]))
        first, last = self._numbers[0], self._numbers[-1]
        return self._began_alone and last - first == len(self._numbers) - 1
