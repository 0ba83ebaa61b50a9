"""Saving a running DDP model's steps and logging maps: `Recorder`."""

from __future__ import annotations

import errno
import math
import os
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchshim._common.argument_checks import integer, require_real
from torchshim.ddp.torch_internals import unwrap_ddp

if TYPE_CHECKING:
    from torchshim.ddp.recording.ddp_recording import DdpRecording
    from torchshim.ddp.recording.session import Session

MAX_EVERY = 2**31 - 1
HANG_AFTER_SECONDS = 60.0
_MAX_HANG_AFTER_SECONDS = 1e9
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_active: list[Recorder] = []


def checked_seconds(name: str, value: Any) -> float:
    require_real(name, value, "a number of seconds")
    if math.isnan(value) or value <= 0:
        raise ValueError(f"{name} must be more than 0 seconds, not {value}")
    return min(float(value), _MAX_HANG_AFTER_SECONDS)


class Recorder:
    """Appends a DistributedDataParallel's steps and maps to `folder/rank<N>.jsonl`.

    Every step is timed. DDP's maps are saved every `every` steps: by default at each step on a
    CPU, and at each 100th on a GPU, where reading them makes the host wait for the device. After
    `hang_after` seconds without progress every thread's stack is saved; None turns that off.

    It adds no collective. A folder that cannot be written raises OSError as the block is entered.
    After that, and on a full disk, a failure gives one warning and training goes on.
    """

    def __init__(
        self,
        ddp_model: Any,
        folder: str | os.PathLike[str],
        every: int | None = None,
        hang_after: float | None = HANG_AFTER_SECONDS,
    ) -> None:
        model = unwrap_ddp(ddp_model)
        from torchshim.ddp.recording.ddp_recording import default_every

        self._model = weakref.ref(model)
        self._folder = Path(folder).absolute()
        self._every = integer(
            "every", default_every(model) if every is None else every, 1, MAX_EVERY
        )
        self._hang_after = None if hang_after is None else checked_seconds("hang_after", hang_after)
        self._session: Session | None = None
        self._recording: DdpRecording | None = None

    def __enter__(self) -> Recorder:
        import torch.distributed as dist

        from torchshim.ddp.recording import process_recorder
        from torchshim.ddp.recording.ddp_recording import DdpRecording
        from torchshim.ddp.recording.session import Session

        model = self._model()
        if model is None or any(other._model() is model for other in _active):
            raise ValueError("this model is already being recorded, or no longer exists")
        if not dist.is_initialized():
            raise ValueError("the process group is destroyed, so there is nothing to record")
        process_recorder.give_way(model, self._folder)
        self._session = session = Session(self._folder, self._hang_after)
        _active.append(self)
        try:
            session.join()
            self._recording = DdpRecording(session, model, self._every)
        except OSError as error:
            if error.errno not in _DISK_FULL:
                self.__exit__(None, None, None)
                raise  # a wrong folder is better found now than after the job
            session.give_up(error)
        except Exception as error:
            session.give_up(error)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._session is None or self not in _active:
            return
        session, recording = self._session, self._recording
        self._session = self._recording = None
        _active.remove(self)
        if recording is not None:
            recording.end(error)
        session.close(error)

    def __repr__(self) -> str:
        status = "recording" if self._session else "not recording"
        return f"<Recorder {status} to {str(self._folder)!r}, every {self._every} step(s)>"


os.register_at_fork(after_in_child=_active.clear)
