"""The recording of one DDP model in one session."""

from __future__ import annotations

import weakref
from typing import Any

import torch.distributed as dist

from torchshim.ddp.recording import identity
from torchshim.ddp.recording.ending import end_marker
from torchshim.ddp.recording.failure import guarded
from torchshim.ddp.recording.session import Session
from torchshim.ddp.recording.tap import DDP_SAMPLE_RATE, tap_of
from torchshim.ddp.torch_internals import ddp_layout, logger_maps, uses_python_reducer


def default_every(model: Any) -> int:
    return 1 if model.device_type == "cpu" else DDP_SAMPLE_RATE


class DdpRecording:
    def __init__(self, session: Session, model: Any, every: int, replicated: Any = None) -> None:
        """`replicated` is the user's module, if `replicate` has built the DDP model for it."""
        self.model = weakref.ref(model)
        module = model.module if replicated is None else replicated
        self._tap = tap_of(model, session.instruments.probes, replicated is not None)
        has_python_reducer = uses_python_reducer(model)
        self._recording = session.begin(
            self._tap.track,
            logger_maps(model.logger),
            model=identity.ddp_model_id(model, module, session.run),
            group=dist.get_process_group_ranks(model.process_group)[0],
            device=model.device_type,
            python_reducer=has_python_reducer,
            replicate=replicated is not None,
            **ddp_layout(model, module),
        )
        if self._recording is not None:
            self._tap.add(self._recording.file, every)
            self._recording.start()

    @guarded
    def end(self, error: BaseException | None) -> None:
        recording, tap, self._recording = self._recording, self._tap, None
        if recording is not None:
            has_failed = "exception" in end_marker(error, None)
            logged_error = tap.maps[0].get("error")
            tap.remove(recording.file, has_succeeded=not has_failed)
            has_news = has_failed or tap.maps[0].get("error") != logged_error
            recording.end(error, tap.maps if has_news else None)
