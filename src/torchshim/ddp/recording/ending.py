"""What the last line of a recording says about how it ended."""

from __future__ import annotations

import re
from typing import Any

from torchshim.ddp.recording.stacks import stack_of_error, telling_frames
from torchshim.ddp.recording.startup._torchshim_startup import UNSEEN_STATUS

# The only places from which the loss of another rank can be raised.
_COMMUNICATION = re.compile(
    r"/torch/(distributed/(?!checkpoint/)|autograd/|nn/parallel/|futures/|cuda/|_ops\.py)"
    r"|/torchshim/ddp/recording/"
)


def end_marker(error: BaseException | None, signal: tuple[str, int] | None) -> dict[str, Any]:
    """The fields of the last line. `signal` is the last that the script handled, with its time."""
    end: dict[str, Any] = {"end": True}
    if signal is not None:
        end["signal"], end["signal_ms"] = signal
    if isinstance(error, SystemExit) and error.code == UNSEEN_STATUS:
        end["status_unseen"] = True
    elif error is not None and not (isinstance(error, SystemExit) and not error.code):
        stack = stack_of_error(error)
        end["exception"] = f"{type(error).__name__}: {error}".removesuffix(": ")
        end["where"] = telling_frames(stack)
        if stack and not _COMMUNICATION.search(stack[0].file):
            end["own_error"] = True
    return end
