"""Which of the shim's C functions, and which public names, the calls have reached."""

import contextlib
import importlib.util
import inspect
import re
from unittest import mock

from support import ROOT

import torchshim as ts
from torchshim._native.library import lib

DECLARED = re.findall(r"^ts_\w+ (ts_\w+)\(", (ROOT / "csrc" / "torchshim.h").read_text(), re.M)
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (ts, ts.compat, ts.ddp)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
CLASS_NAMES = {value: name for name, value in PUBLIC.items() if isinstance(value, type)}
FUNCTION_NAMES = {value: name for name, value in PUBLIC.items() if not isinstance(value, type)}
HAS_TORCHVISION = importlib.util.find_spec("torchvision") is not None

# Outcomes that the areas count by name. The rare ones are too slow to wait for in a short soak.
OUTCOMES = {
    "a folder's load and save",
    "a use in audited source",
    "a written dataset, read natively",
}
RARE_OUTCOMES = {"decompiling an old archive", "export to .onnx", "export to .pt", "export to .pt2"}
OUT_OF_REACH = {
    "ts_attach",  # runs once, as the shim is opened
    "ts_loaders_stop",  # runs at exit, and no worker loads anything after it
    "ts_gather_on_one_thread",  # runs as a loader's background thread starts
    *([] if HAS_TORCHVISION else ["ts_torch_draw"]),  # serves torchvision's random transforms
    "torchshim.BuildError",  # the shim is built before any test runs
    "torchshim.ddp.Recorder",  # needs a process group; tests/ddp/recording/ runs real jobs
}


class Reach:
    """Counts the successes of each function. A failure may never have got past the first check.

    A class is reached when a call returns or raises an instance of it.
    """

    def __init__(self, outcomes=()):
        self.successes = dict.fromkeys([*DECLARED, *PUBLIC, *outcomes], 0)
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

    def add(self, reached):
        """Takes the counts of a `Caller`."""
        for key, count in reached.items():
            names = map(CLASS_NAMES.get, key.__mro__) if isinstance(key, type) else [key]
            for name in self.successes.keys() & names:
                self.successes[name] += count

    def missed(self):
        return {name for name, count in self.successes.items() if not count}
