"""Feeding one model's steps and logging maps to the files that record it."""

from __future__ import annotations

import math
import os
import weakref
from typing import Any

from torchshim import _torch
from torchshim.ddp.recording import probes
from torchshim.ddp.recording.record_file import Maps, RecordFile
from torchshim.ddp.recording.timeline import Track

DDP_SAMPLE_RATE = 100  # DDP has a setter for its rate, but no getter
_ALWAYS_SAMPLED = 10


class _SamplingLogger:
    """Stands in for DDP's logger, which is refreshed at the start of each synchronized forward.

    Unlike a forward hook, it is left out when the model is copied or pickled.
    """

    def __init__(self, logger: Any, tap: Tap) -> None:
        self.logger, self.tap = logger, tap

    def set_runtime_stats_and_log(self) -> None:
        tap = self.tap
        tap.write(tap.new_sample(self.logger))
        tap.track.iteration += 1

    def __del__(self) -> None:
        """The model goes before its recorder does, as when a script's `main` returns."""
        if self.tap.has_lost_its_model:
            self.tap.finish_last_step(self.logger)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.logger, name)


def tap_of(model: Any) -> Tap:
    return model.logger.tap if isinstance(model.logger, _SamplingLogger) else Tap(model)


class Tap:
    """It holds neither the model nor its logger, which would keep the parameters alive."""

    def __init__(self, model: Any) -> None:
        self.files: dict[RecordFile, int] = {}  # with the steps from one sample to the next
        self.maps: Maps = _torch.logger_maps(model.logger)
        self.track = Track(model.device if model.device.type == "cuda" else None)
        self.track.iteration = self.track.done = self._sampled = self.maps[1]["iteration"]
        self._knows_iteration = False  # the maps have it only from the next sample on
        self._rate = 1
        self._process = os.getpid()
        self._model = weakref.ref(model)
        self._probed = probes.Probed(model, self.track, self.write)
        # The compiler traces through all of a model that uses the Python reducer.
        self._is_probed = not _torch.uses_python_reducer(model)

    def add(self, file: RecordFile, every: int) -> None:
        if not self.files and (model := self._model()) is not None:
            model.logger = _SamplingLogger(model.logger, self)
            if self._is_probed:
                probes.attach(self._probed)
        self.files[file] = every
        self._set_rate()

    def remove(self, file: RecordFile, has_succeeded: bool) -> None:
        if (model := self._model()) is not None:
            if has_succeeded:
                self.finish_last_step(model.logger.logger)
            self.maps = _torch.logger_maps(model.logger)
        self.write()
        del self.files[file]
        self._set_rate()
        if not self.files:
            if self._is_probed:
                probes.detach(self._probed)
            if model is not None:
                model.logger = model.logger.logger

    @property
    def has_lost_its_model(self) -> bool:
        return bool(self.files) and self._model() is None and self._process == os.getpid()

    def finish_last_step(self, logger: Any) -> None:
        """The maps lag a step behind."""
        if self._is_probed:
            sample, timeline = self.new_sample(logger), self.track.timeline
            if timeline is not None and timeline.device_clock is not None:
                timeline.device_clock.catch_up()
            self.write(sample)

    def _set_rate(self) -> None:
        self._rate = math.gcd(*self.files.values()) if self._knows_iteration else 1
        if (model := self._model()) is not None:
            self.track.is_always_sampled = self._rate == 1 and model.device_type == "cpu"
            _torch.set_ddp_sample_rate(model, self._rate if self.files else DDP_SAMPLE_RATE)

    def write(self, sample: Maps | None = None) -> None:
        """A step's row is written as the next step begins, which it thereby shows too."""
        rows, self.track.rows = self.track.rows, []
        for file, every in self.files.items():
            file.write(rows, sample if self._sampled % every == 0 else None)

    def new_sample(self, logger: Any) -> Maps | None:
        logger.set_runtime_stats_and_log()
        if self.track.iteration % self._rate:
            return None
        _, ints = self.maps = _torch.logger_maps(logger)
        before, self._sampled = self._sampled, ints["iteration"]
        if not self._knows_iteration:
            self._knows_iteration = True
            self.track.iteration = self.track.done = self._sampled
            self._set_rate()
            if before >= _ALWAYS_SAMPLED:
                return None  # it has the timings of whichever step DDP sampled last
        if self._sampled == before:
            return None
        overlap_ns = ints.get("backward_compute_comm_overlap_time", 0)
        self.track.split_backward((ints.get("backward_comm_time", 0) - overlap_ns) // 1000)
        return self.maps


probes.keep_from_compiler(
    _SamplingLogger.set_runtime_stats_and_log, _SamplingLogger.__getattr__, Tap.write
)
