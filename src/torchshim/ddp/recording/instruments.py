"""The probes and the watchdog, which all recordings of a process share."""

from __future__ import annotations

import os
import threading

from torchshim.ddp.recording import failure
from torchshim.ddp.recording.probes import Probes
from torchshim.ddp.recording.watchdog import Watchdog


class Instruments:
    def __init__(self) -> None:
        self.users = 0
        self.probes = Probes()
        self.seen = self.probes.seen
        try:
            self.probes.install()
            self.watchdog = Watchdog(self.seen.sites)
        except BaseException:
            self.probes.uninstall()
            raise

    def turn_off(self, error: Exception) -> None:
        self.seen.turn_off()
        self.probes.ddp_models.clear()
        self.probes.plain_models = None


_current: Instruments | None = None
_lock = threading.RLock()
_inherited: list[object] = []


def acquire() -> Instruments:
    global _current
    with _lock:
        if _current is None:
            _current = Instruments()
            failure.handlers.append(_current.turn_off)
        _current.users += 1
        return _current


def release(instruments: Instruments) -> None:
    global _current
    with _lock:
        instruments.users -= 1
        if not instruments.users and instruments is _current:
            _current = None
            failure.handlers.remove(instruments.turn_off)
            instruments.probes.uninstall()
            instruments.watchdog.stop()


def _forget_in_child() -> None:
    """A forked process, such as a loader's worker, must not touch the parent's GPU or files."""
    global _current, _lock
    inherited, _current, _lock = _current, None, threading.RLock()
    failure.handlers.clear()
    if inherited is not None:
        # Freeing the timelines' CUDA events would call CUDA, which fails after a fork.
        _inherited.extend([inherited, *inherited.seen.timelines.values()])
        inherited.probes.ddp_models.clear()
        inherited.probes.uninstall()
        if inherited.watchdog.stacks is not None:
            inherited.watchdog.stacks.unregister()


os.register_at_fork(after_in_child=_forget_in_child)
