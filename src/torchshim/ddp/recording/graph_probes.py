"""Probes that time the replays of a CUDA graph in which training was captured.

A replay runs no Python, so no other probe sees the passes and the optimizer step in it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch

from torchshim.ddp.recording.failure import guarded
from torchshim.ddp.recording.patches import Patches
from torchshim.ddp.recording.timeline import OTHER, CapturedStep, Phase, Timeline


class GraphProbes:
    def __init__(self, timelines: dict[int, Timeline], write_steps: Callable[[], None]) -> None:
        self._timelines, self._write_steps = timelines, write_steps
        self._steps = weakref.WeakKeyDictionary[Any, list[CapturedStep]]()
        self._backwards_before = 0

    def install(self, patches: Patches) -> None:
        graph = torch.cuda.CUDAGraph
        patches.wrap(graph, "capture_begin", self._capture_probe, self._begin_capture)
        patches.wrap(graph, "capture_end", self._capture_probe, self._end_capture)
        patches.wrap(graph, "replay", self._replay_probe)

    def _capture_probe(self, call: Any, note: Callable[[Timeline, Any], None]) -> Any:
        def probe(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not (timeline := self._timelines.get(get_ident())):
                return call(graph, *args, **kwargs)
            note(timeline, graph)
            try:
                return call(graph, *args, **kwargs)
            except BaseException:
                timeline.captured = None  # the job may go on without the graph
                raise

        return probe

    @guarded
    def _begin_capture(self, timeline: Timeline, graph: Any) -> None:
        timeline.captured, self._backwards_before = [], timeline.backwards

    @guarded
    def _end_capture(self, timeline: Timeline, graph: Any) -> None:
        steps, timeline.captured = timeline.captured, None
        if steps is not None and timeline.backwards > self._backwards_before:
            self._steps[graph] = steps

    @guarded
    def _begin_replay(self, timeline: Timeline, graph: Any) -> Phase | None:
        if graph not in self._steps or timeline.phase is not OTHER:
            return None
        self._write_steps()
        return timeline.begin_forward(0, None, False)

    @guarded
    def _end_replay(self, timeline: Timeline, graph: Any, outer: Phase) -> None:
        timeline.leave(outer)
        for step in self._steps[graph]:
            timeline.repeat_step(step)

    def _replay_probe(self, replay: Any) -> Any:
        def probe(graph: Any) -> Any:
            timeline = self._timelines.get(get_ident())
            outer = timeline and self._begin_replay(timeline, graph)
            try:
                return replay(graph)
            finally:
                if timeline and outer:
                    self._end_replay(timeline, graph, outer)

        return probe
