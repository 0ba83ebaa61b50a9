"""Stacks that are written without Python's help: on SIGTERM, and when the GIL is never released."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import signal
import struct
import threading
import time
from pathlib import Path

_ALARM = signal.SIGRTMAX - 3
_SIGEV_THREAD_ID = 4
_SIGEVENT_BYTES = 64


class SignalStacks:
    """faulthandler writes to the file from its signal handler, and then lets the signal act.

    A handler in Python would not do: it cannot run while a rank waits in a collective.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("ab", buffering=0)
        self._size_seen = 0
        # A program with a handler of its own may live on, and will say how it ends.
        self._has_sigterm = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        self._timers = ctypes.CDLL("librt.so.1")
        self._timer: ctypes.c_void_p | None = None
        if self._has_sigterm:
            faulthandler.register(signal.SIGTERM, self._file, chain=True)
        faulthandler.register(_ALARM, self._file)

    def set_alarm(self, seconds: float) -> None:
        """Unless called again in time, writes the stacks from the thread that first called it.

        `faulthandler.dump_traceback_later` has one timer, which the program may be using.
        """
        if self._timer is None:
            # The reader tells the two kinds of dump apart by the thread that wrote them.
            signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {_ALARM})
            event = struct.pack("Piii", 0, _ALARM, _SIGEV_THREAD_ID, threading.get_native_id())
            timer = ctypes.c_void_p()
            padded = event.ljust(_SIGEVENT_BYTES, b"\0")
            if self._timers.timer_create(time.CLOCK_MONOTONIC, padded, ctypes.byref(timer)):
                return
            self._timer = timer
        once = struct.pack("llll", 0, 0, int(seconds), int(seconds % 1 * 1e9))
        self._timers.timer_settime(self._timer, 0, once, None)

    def cancel_alarm(self) -> None:
        if (timer := self._timer) is not None:
            self._timer = None
            self._timers.timer_delete(timer)

    def erase_outlived(self) -> None:
        """Erases a dump that was already there at the previous call: the process has gone on.

        A newer one may come from a SIGTERM that is about to end the process.
        """
        with contextlib.suppress(OSError):
            size = os.fstat(self._file.fileno()).st_size
            if size and size == self._size_seen:
                size = self._file.truncate(0)
            self._size_seen = size

    def unregister(self) -> None:
        faulthandler.unregister(_ALARM)
        # Unregistering brings back the default, which would drop a handler that was set since.
        handler = signal.getsignal(signal.SIGTERM)
        is_main = threading.current_thread() is threading.main_thread()
        if self._has_sigterm and (handler == signal.SIG_DFL or is_main):
            faulthandler.unregister(signal.SIGTERM)
            if handler != signal.SIG_DFL:
                signal.signal(signal.SIGTERM, handler)

    def close(self) -> None:
        self.unregister()
        with contextlib.suppress(OSError):
            self._file.close()
            self.path.unlink()
