"""Sets up recording as Python starts, and then gives way to the user's own `sitecustomize`."""

import importlib
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    try:
        if sys.version_info >= (3, 10):  # noqa: UP036 (a launcher may run any Python)
            importlib.import_module("_torchshim_startup").install()
    finally:
        sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _start()
