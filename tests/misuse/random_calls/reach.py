"""Which of the shim's C functions the calls have reached."""

import contextlib
import re
from unittest import mock

from support import ROOT

from torchshim._native.library import lib

DECLARED = re.findall(r"^ts_\w+ (ts_\w+)\(", (ROOT / "csrc" / "torchshim.h").read_text(), re.M)
OUT_OF_REACH = {
    "ts_attach",  # runs once, as the shim is opened
    "ts_loaders_stop",  # runs at exit, and no worker loads anything after it
    "ts_torch_draw",  # needs torchvision's random transforms, which have their own random test
    "ts_gather_on_one_thread",  # runs as a loader's background thread starts
}


class Reach:
    """Counts the successes of each function. A failure may never have got past the first check."""

    def __init__(self):
        self.successes = dict.fromkeys(DECLARED, 0)
        self._counters = {name: self._counter(name, getattr(lib, name)) for name in DECLARED}

    def _counter(self, name, function):
        def count(*arguments):
            status = function(*arguments)
            self.successes[name] += status >= 0
            return status

        return count

    @contextlib.contextmanager
    def counting(self):
        with mock.patch.multiple(lib, **self._counters):
            yield

    def missed(self):
        return {name for name, count in self.successes.items() if not count}
