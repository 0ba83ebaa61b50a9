"""Saving a running job's steps and logging maps: `Recorder`."""

from __future__ import annotations

import contextlib
import math
import os
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchshim import _torch
from torchshim._checks import integer, require_real
from torchshim.ddp.recording import identity, process
from torchshim.ddp.recording.record_file import RecordFile
from torchshim.ddp.recording.stacks import stack_of_error, telling_frames
from torchshim.ddp.recording.startup._torchshim_startup import UNSEEN_STATUS

if TYPE_CHECKING:
    from torchshim.ddp.recording.tap import Tap

MAX_EVERY = 2**31 - 1
HANG_AFTER_SECONDS = 60.0
_MAX_HANG_AFTER_SECONDS = 1e9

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

    It adds no collective. If the disk fills up it warns once, and training goes on.
    """

    _gives_way = False  # to the script's own recorder

    def __init__(
        self,
        ddp_model: Any,
        folder: str | os.PathLike[str],
        every: int | None = None,
        hang_after: float | None = HANG_AFTER_SECONDS,
    ) -> None:
        model = _torch.unwrap_ddp(ddp_model)
        self._model = weakref.ref(model)
        self._folder = Path(folder).absolute()
        if every is None:
            from torchshim.ddp.recording.tap import DDP_SAMPLE_RATE

            every = 1 if model.device_type == "cpu" else DDP_SAMPLE_RATE
        self._every = integer("every", every, 1, MAX_EVERY)
        self._hang_after = None if hang_after is None else checked_seconds("hang_after", hang_after)
        self._recording: tuple[RecordFile, Tap, contextlib.ExitStack] | None = None

    def __enter__(self) -> Recorder:
        import torch.distributed as dist

        from torchshim.ddp.recording import watchdog
        from torchshim.ddp.recording.tap import tap_of

        model = self._model()
        others = [other for other in _active if other._model() is model]
        if model is None or not all(other._gives_way for other in others):
            raise ValueError("this model is already being recorded, or no longer exists")
        if not dist.is_initialized():
            raise ValueError("the process group is destroyed, so there is nothing to record")
        for other in others:
            if other._folder.resolve() == self._folder.resolve():
                other.__exit__(None, None, None)
        tap = tap_of(model)
        run, rank = identity.run_id(), dist.get_rank()
        # The Python reducer's steps are out of sight, so it would always seem to stand still.
        hang_after = None if _torch.uses_python_reducer(model) else self._hang_after
        stacks = watchdog.stacks_path(self._folder, rank)
        file = RecordFile(
            self._folder / f"rank{rank}.jsonl",
            _torch.logger_maps(model.logger),
            run=run,
            model=identity.model_id(model, run),
            global_rank=rank,
            group=dist.get_process_group_ranks(model.process_group)[0],
            device=model.device_type,
            process=process.own_name(),
            stacks=stacks.name,
            hang_after_s=hang_after,
            python_reducer=_torch.uses_python_reducer(model),
            **_torch.ddp_layout(model),
        )
        cleanup = contextlib.ExitStack()
        cleanup.callback(file.close)
        tap.add(file, self._every)
        self._recording = file, tap, cleanup
        _active.append(self)
        if hang_after is not None:
            watch = watchdog.Watch(hang_after, tap.track, file)
            watchdog.start(watch, stacks)
            cleanup.callback(watchdog.stop, watch)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._recording is None or self not in _active:
            return
        (file, tap, cleanup), self._recording = self._recording, None
        _active.remove(self)
        end: dict[str, Any] = {"end": True}
        if isinstance(error, SystemExit) and error.code == UNSEEN_STATUS:
            end["status_unseen"], error = True, None
        if isinstance(error, SystemExit) and not error.code:
            error = None
        logged_error = tap.maps[0].get("error")
        with cleanup:
            tap.remove(file, has_succeeded=error is None)
            end |= tap.track.position
            if error is not None:
                end["exception"] = f"{type(error).__name__}: {error}".removesuffix(": ")
                end["where"] = telling_frames(stack_of_error(error))
            has_news = error is not None or tap.maps[0].get("error") != logged_error
            file.note(end, tap.maps if has_news else None)

    def __repr__(self) -> str:
        status = "recording" if self._recording else "not recording"
        return f"<Recorder {status} to {str(self._folder)!r}, every {self._every} step(s)>"


os.register_at_fork(after_in_child=_active.clear)
