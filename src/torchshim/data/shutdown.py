"""Stopping the workers of all loaders before the interpreter goes away."""

from __future__ import annotations

import atexit
import functools
import threading

from torchshim._native.library import lib
from torchshim.data.python_dataset import abandon_batches_in_progress

_EXIT_WAIT_MS = 3000


class _WorkerStopper:
    """Stops the workers when `atexit` releases this object, after all exit functions have run.

    An ordinary exit function would run before those that were registered earlier, and they could
    then not use a loader.
    """

    def __del__(self) -> None:
        # A child of multiprocessing also drops the exit functions, as it starts.
        if not threading.main_thread().is_alive() and not lib.ts_loaders_stop(_EXIT_WAIT_MS):
            abandon_batches_in_progress()
            lib.ts_loaders_stop(_EXIT_WAIT_MS)


@functools.cache
def stop_workers_at_exit() -> None:
    atexit.register(id, _WorkerStopper())
