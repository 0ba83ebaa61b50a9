"""Feeding one DDP model's steps and logging maps to the files that record it."""

from __future__ import annotations

import math
import os
import weakref
from typing import Any

from torchshim._common.torch_internals import hidden_from_dynamo
from torchshim.ddp.recording.failure import guarded
from torchshim.ddp.recording.probes import Probes
from torchshim.ddp.recording.record_file import Maps, RecordFile
from torchshim.ddp.recording.record_format import GRADIENTS
from torchshim.ddp.recording.sync_check import SyncCheck, gradient_bytes
from torchshim.ddp.recording.timeline import Timeline, Track
from torchshim.ddp.torch_internals import logger_maps, set_ddp_sample_rate, uses_python_reducer

DDP_SAMPLE_RATE = 100  # DDP has a setter for its rate, but no getter
_ALWAYS_SAMPLED = 10


class _SamplingLogger:
    """Stands in for DDP's logger, which is refreshed at the start of each synchronized forward.

    Unlike a forward hook, it is left out when the model is copied or pickled.
    """

    def __init__(self, logger: Any, tap: Tap) -> None:
        self.logger, self.tap = logger, tap

    @hidden_from_dynamo
    def set_runtime_stats_and_log(self) -> None:
        self.logger.set_runtime_stats_and_log()
        self.tap.begin_iteration(self.logger)

    def __del__(self) -> None:
        """Saves the last step if the model is freed before its recorder, as when `main` returns."""
        if self.tap.has_lost_its_model:
            self.tap.finish_last_step(self.logger)

    @hidden_from_dynamo
    def __getattr__(self, name: str) -> Any:
        return getattr(self.logger, name)


def tap_of(model: Any, probes: Probes, is_replicate: bool) -> Tap:
    if isinstance(model.logger, _SamplingLogger):
        return model.logger.tap
    return Tap(model, probes, is_replicate)


class Tap:
    """It holds neither the model nor its logger, which would keep the parameters alive."""

    def __init__(self, model: Any, probes: Probes, is_replicate: bool) -> None:
        self.files: dict[RecordFile, int] = {}  # with the steps from one sample to the next
        self.maps: Maps = logger_maps(model.logger)
        self.is_replicate = is_replicate
        self.track = Track(model.device if model.device.type == "cuda" else None)
        self.track.iteration = self.track.done = self._sampled = self.maps[1]["iteration"]
        self.track.announce_reduction = self._announce_reduction
        self._knows_iteration = False  # the maps have it only from the next sample on
        self._rate = 1
        self._process = os.getpid()
        self._probes, self._key = probes, id(model)
        # Another object may come to have a dead model's id.
        self._model = weakref.ref(model, lambda _: self._stop_probing())
        # The compiler traces through all of a model that uses the Python reducer.
        self._is_probed = not uses_python_reducer(model)
        log = probes.seen.collectives
        self._channel = log.channel(model.process_group)
        self._sync_check = SyncCheck(gradient_bytes(model.parameters()), log, self._write_to_all)
        # For each of the model's optimizers, the backward passes before its latest step.
        self._optimizers: dict[weakref.ref[Any], int | None] = {}
        self._first_backward = 0
        # Cached, as finding a site at each step is costly.
        self._backward_sites: dict[object, int] = {}

    def add(self, file: RecordFile, every: int) -> None:
        if not self.files and (model := self._model()) is not None:
            model.logger = _SamplingLogger(model.logger, self)
            self._first_backward = self._probes.seen.move_here(self.track).backwards
            if self._is_probed:
                self._probes.ddp_models[self._key] = self
            if self.is_replicate:
                self._probes.time_replicate()
        self.files[file] = every
        self._set_rate()

    def remove(self, file: RecordFile, has_succeeded: bool) -> None:
        model = self._model()
        try:
            if model is not None:
                if has_succeeded:
                    self.finish_last_step(model.logger.logger)
                self.maps = logger_maps(model.logger)
            self.write()
        finally:
            del self.files[file]
            self._set_rate()
            if not self.files:
                self._stop_probing()
                if model is not None:
                    model.logger = model.logger.logger
                if self.track.timeline is not None:
                    self.track.timeline.remove(self.track)

    def _stop_probing(self) -> None:
        if self._probes.ddp_models.get(self._key) is self:
            del self._probes.ddp_models[self._key]

    @property
    def _is_live(self) -> bool:
        """Not in a forked process, nor after a failure."""
        return self._probes.seen.is_on and self._process == os.getpid()

    @property
    def has_lost_its_model(self) -> bool:
        return bool(self.files) and self._model() is None and self._is_live

    @guarded
    def finish_last_step(self, logger: Any) -> None:
        """DDP updates its maps only as the next step begins, so this forces the last update."""
        if self._is_probed and self._is_live:
            logger.set_runtime_stats_and_log()
            sample, timeline = self._new_sample(logger), self.track.timeline
            if timeline is not None and timeline.device_clock is not None:
                timeline.device_clock.catch_up()
            self.write(sample)

    @guarded
    def begin_iteration(self, logger: Any) -> None:
        if self._probes.seen.is_on:
            self.write(self._new_sample(logger))
            self.track.iteration += 1

    def _set_rate(self) -> None:
        self._rate = math.gcd(*self.files.values()) if self._knows_iteration else 1
        if (model := self._model()) is not None:
            self.track.is_always_sampled = self._rate == 1 and model.device_type == "cpu"
            set_ddp_sample_rate(model, self._rate if self.files else DDP_SAMPLE_RATE)

    def write(self, sample: Maps | None = None) -> None:
        """Writes the finished rows. It runs as the next step begins, so a row shows that too."""
        rows, self.track.rows = self.track.rows, []
        for file, every in self.files.items():
            file.write(rows, sample if self._sampled % every == 0 else None)

    def _write_to_all(self, line: dict[str, Any]) -> None:
        for file in self.files:
            file.add(line)

    def _new_sample(self, logger: Any) -> Maps | None:
        if self.track.iteration % self._rate:
            return None
        _, ints = self.maps = logger_maps(logger)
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

    def _announce_reduction(self) -> None:
        """The reducer's all-reduces start in C++, so one entry stands for all of a pass."""
        if self._channel is not None and (timeline := self.track.timeline) is not None:
            seen = self._probes.seen
            if (site := self._backward_sites.get(timeline.backward_call)) is None:
                site = seen.site_of_call(timeline, "backward")
                if timeline.backward_call is not None:
                    self._backward_sites[timeline.backward_call] = site
            seen.collectives.add(self._channel, GRADIENTS, -1, -1, site)

    def after_optimizer(self, timeline: Timeline, optimizer: Any) -> None:
        key, track, model = weakref.ref(optimizer), self.track, self._model()
        if model is None:
            return
        if key not in self._optimizers:
            own = set(map(id, model.parameters()))
            trained = (id(p) for group in optimizer.param_groups for p in group["params"])
            self._optimizers = {ref: last for ref, last in self._optimizers.items() if ref()}
            self._optimizers[key] = None if own.isdisjoint(trained) else self._first_backward
        if (last := self._optimizers[key]) is None:
            return
        track.optimizer_steps += 1
        if timeline.backward_depth or timeline is not track.timeline:
            return  # it steps each parameter as soon as that is reduced
        self._optimizers[key], cause = timeline.backwards, None
        if track.unreduced_at > max(last, track.reduced_at):
            cause = "no_sync"
        elif track.reduced_at <= last < timeline.backwards:
            cause = "bypassed"
        if cause is not None and all(p.grad is None for p in model.parameters()):
            cause = None
        self._sync_check.at_ddp_step(track.done, cause)
