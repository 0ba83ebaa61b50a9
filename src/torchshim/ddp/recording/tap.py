"""Feeding one model's steps and logging maps to the files that record it."""

from __future__ import annotations

import math
import weakref
from typing import Any

from torchshim import _torch
from torchshim.ddp.recording import probes
from torchshim.ddp.recording.record_file import Maps, RecordFile
from torchshim.ddp.recording.timeline import Step, Track

DDP_SAMPLE_RATE = 100  # DDP has a setter for its rate, but no getter
_ALWAYS_SAMPLED = 10


class _SamplingLogger:
    """Stands in for DDP's logger, which is refreshed at the start of each synchronized forward.

    Unlike a forward hook, it is left out when the model is copied or pickled.
    """

    def __init__(self, logger: Any, tap: Tap) -> None:
        self.logger, self.tap = logger, tap

    def set_runtime_stats_and_log(self) -> None:
        self.tap.begin_iteration(self.logger)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.logger, name)


def tap_of(model: Any) -> Tap:
    return model.logger.tap if isinstance(model.logger, _SamplingLogger) else Tap(model)


class Tap:
    """It holds neither the model nor its logger, which would keep the parameters alive."""

    def __init__(self, model: Any) -> None:
        self.files: dict[RecordFile, int] = {}  # with the steps from one sample to the next
        self.maps: Maps = _torch.logger_maps(model.logger)
        self.track = Track(model.device if model.device.type == "cuda" else None, self._hold)
        self.track.iteration = self.track.done = self._sampled = self.maps[1]["iteration"]
        # After its first steps DDP's count is stale until it samples again.
        self._knows_iteration = self._sampled < _ALWAYS_SAMPLED
        self._rate = 1
        self._model = weakref.ref(model)
        self._probed = probes.Probed(model, self.track, self._on_forward)
        # The compiler traces through all of a model that uses the Python reducer.
        self._is_probed = not _torch.uses_python_reducer(model)

    def add(self, file: RecordFile, every: int) -> None:
        if not self.files and (model := self._model()) is not None:
            model.logger = _SamplingLogger(model.logger, self)
            if self._is_probed:
                probes.attach(self._probed)
        self.files[file] = every
        self._set_rate()

    def remove(self, file: RecordFile, take_last_sample: bool) -> None:
        if self.track.timeline is not None:
            self.track.timeline.clock.catch_up()
        if (model := self._model()) is not None:
            if take_last_sample and self._is_probed:
                self._sample(model.logger.logger)  # the maps lag a step behind
            self.maps = _torch.logger_maps(model.logger)
        file.flush()
        del self.files[file]
        self._set_rate()
        if not self.files:
            if self._is_probed:
                probes.detach(self._probed)
            if model is not None:
                model.logger = model.logger.logger

    def _set_rate(self) -> None:
        self._rate = math.gcd(*self.files.values()) if self._knows_iteration else 1
        if (model := self._model()) is not None:
            _torch.set_ddp_sample_rate(model, self._rate if self.files else DDP_SAMPLE_RATE)

    def _hold(self, step: Step) -> None:
        number, iteration, end_ns, forwards, optimizer_steps, times = step
        for file in self.files:
            end_ms = (end_ns - file.started_ns) // 10**6
            file.hold_step((number, iteration, end_ms, forwards, optimizer_steps, *times))

    def _on_forward(self, reduces: bool) -> None:
        """A step's row is written as the next step begins, which it thereby shows too."""
        if not reduces:  # otherwise DDP is about to call the logger
            for file in self.files:
                file.flush()

    def _sample(self, logger: Any) -> None:
        logger.set_runtime_stats_and_log()
        track = self.track
        if track.iteration % self._rate:
            return
        maps = self.maps = _torch.logger_maps(logger)
        iteration = maps[1]["iteration"]
        if not self._knows_iteration:
            self._knows_iteration, track.iteration, track.done = True, iteration, iteration
            self._set_rate()
        elif iteration != self._sampled:
            for file, every in self.files.items():
                if iteration % every == 0:
                    file.hold_sample(maps)
        self._sampled = iteration

    def begin_iteration(self, logger: Any) -> None:
        self._sample(logger)
        self.track.iteration += 1
        for file in self.files:
            file.flush()


probes.keep_from_compiler(_SamplingLogger.set_runtime_stats_and_log, _SamplingLogger.__getattr__)
