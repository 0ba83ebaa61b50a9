"""What `torchshim record` does in each process that imports torch."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from torchshim.ddp.recording import failure, identity
from torchshim.ddp.recording.ddp_recording import DdpRecording, default_every
from torchshim.ddp.recording.ending import end_marker
from torchshim.ddp.recording.failure import guarded
from torchshim.ddp.recording.identity import ALONE, Place
from torchshim.ddp.recording.plain_models import PlainModels
from torchshim.ddp.recording.session import Session
from torchshim.ddp.recording.stacks import users_frames
from torchshim.ddp.recording.startup._torchshim_startup import Settings, file_sizes
from torchshim.ddp.recording.timeline import Track
from torchshim.ddp.recording.watch import Watch
from torchshim.ddp.torch_internals import uses_python_reducer


def _given(argument: object, variable: str) -> int:
    """What `init_process_group` will take for its rank or world size, or -1."""
    if isinstance(argument, int) and argument >= 0:
        return argument
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else -1


class ProcessRecorder:
    """Records one process under `torchshim record`.

    Launchers and loaders' workers import torch too, so it writes nothing until the process joins a
    process group, trains, or stops making progress in the user's script.
    """

    def __init__(self, settings: Settings) -> None:
        self._every = settings.every
        self.session = session = Session(
            Path(settings.folder), settings.hang_after, settings.launch
        )
        self.ddp_recordings: list[DdpRecording] = []
        self._plain_models = PlainModels(session, self._prepare_to_train)
        session.instruments.probes.plain_models = self._plain_models
        self._sizes = file_sizes(settings.folder)
        self._setup = Track(None)
        self._setup.timeline = session.seen.own_timeline()
        self._watch = Watch(settings.hang_after, self._setup, self._note_setup, session.is_over)
        self._watch_setup(True)

    def _watch_setup(self, is_wanted: bool) -> None:
        """Turns the watch for hangs during setup on or off. Each model later has its own."""
        watchdog = self.session.watchdog
        with watchdog.lock:
            watchdog.watches[:] = [watch for watch in watchdog.watches if watch is not self._watch]
            watchdog.watches += [self._watch] * is_wanted
            watchdog.wake()

    def _place_before_joining(self, is_hung: bool) -> Place | None:
        """None for a process that may only be serving the job, such as a worker or a launcher."""
        if multiprocessing.parent_process() is not None:
            return None
        if (place := identity.place_from_launcher()) is not None:
            return place
        has_company = file_sizes(str(self.session.folder)) != self._sizes
        return ALONE if is_hung and not has_company else None

    def _note_setup(self, fields: dict[str, Any]) -> None:
        session = self.session
        if session.place is None and fields["still_s"] and users_frames(fields["where"]):
            is_long = fields["still_s"] >= (session.hang_after or 0)
            if (place := self._place_before_joining(is_long)) is not None:
                session.open(place)
        if session.file is not None:
            if "threads" in fields:
                session.write_latest_collectives()
            session.file.note(fields)

    def _prepare_to_train(self) -> None:
        if dist.is_initialized():
            self.session.join()
        elif self.session.place != ALONE or self.session.is_over():
            self.session.open(ALONE)
        self._watch_setup(False)

    def _end_models(self, error: BaseException | None) -> None:
        self._plain_models.end(error)
        while self.ddp_recordings:
            self.ddp_recordings.pop().end(error)

    @guarded
    def expect_optimizer(self) -> None:
        self._plain_models.expects_optimizer = True

    @guarded
    def begin_joining(self, rank: object, world_size: object) -> Callable[[], None] | None:
        """Returns the function to call when `init_process_group` returns or raises."""
        if dist.is_initialized():  # torch is about to refuse the call
            return None
        self._end_models(None)
        self._watch_setup(True)
        place = Place(_given(rank, "RANK"), _given(world_size, "WORLD_SIZE"))
        if 0 <= place.rank < place.world_size:
            self.session.open(place)
        timeline = self._setup.timeline = self.session.seen.own_timeline()
        timeline.progress += 1
        outer = timeline.begin_wait()

        @guarded
        def end_joining() -> None:
            timeline.progress += 1
            timeline.leave(outer)
            if dist.is_initialized():
                self.session.join()

        return end_joining

    @guarded
    def record_ddp(self, model: Any, replicated: Any) -> None:
        # Without a logger or with the Python reducer, the all-reduce cannot be observed, so the
        # model is timed like one without DDP.
        if model.logger is None or uses_python_reducer(model) or self.session.has_failed:
            return
        self._plain_models.end(None)
        for unused in [old for old in self.ddp_recordings if old.model() is None]:
            self.ddp_recordings.remove(unused)
            unused.end(None)
        self._prepare_to_train()
        every = self._every or default_every(model)
        self.ddp_recordings.append(DdpRecording(self.session, model, every, replicated))

    @guarded
    def finish(self, error: BaseException | None) -> None:
        session = self.session
        try:
            has_raised = users_frames(end_marker(error, None).get("where", ()))
            if (
                session.place is None
                and has_raised
                and (place := self._place_before_joining(False))
            ):
                session.open(place)  # the other ranks are about to wait for this one
            self._watch_setup(False)
            self._end_models(error)
        finally:
            session.close(error)


_recorder: ProcessRecorder | None = None
_has_started = False


def start(settings: Settings) -> ProcessRecorder | None:
    """None once the process's recording has ended, or if it could not begin."""
    global _recorder, _has_started
    if not _has_started:
        _has_started = True
        try:
            _recorder = ProcessRecorder(settings)
        except Exception as error:
            failure.warn(f"torchshim cannot record this process ({error!r}); training goes on")
    return _recorder


def give_way(model: Any, folder: Path) -> None:
    """Stops recording a model that the script's own `Recorder` records to the same folder."""
    if _recorder is not None and _recorder.session.folder.resolve() == folder.resolve():
        for recording in _recorder.ddp_recordings:
            if recording.model() is model:
                recording.end(None)


def finish(error: BaseException | None) -> None:
    global _recorder
    recorder, _recorder = _recorder, None
    if recorder is not None:
        recorder.finish(error)


def _forget_in_child() -> None:
    """A forked process starts afresh if it joins a process group or builds an optimizer."""
    global _recorder, _has_started
    _recorder, _has_started = None, False


os.register_at_fork(after_in_child=_forget_in_child)
