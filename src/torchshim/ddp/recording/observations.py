"""What the probes of a process have seen, which all of its recordings share."""

from __future__ import annotations

import sys
from threading import get_ident
from typing import Any

import torch

from torchshim.ddp.recording.collective_log import CollectiveLog
from torchshim.ddp.recording.gc_clock import GcClock
from torchshim.ddp.recording.process import MemoryGauge
from torchshim.ddp.recording.sites import Sites
from torchshim.ddp.recording.stacks import frame_of
from torchshim.ddp.recording.timeline import Timeline, Track


class Observations:
    def __init__(self) -> None:
        self.definitions: list[dict[str, Any]] = []  # of sites and channels, as lines of a file
        self.sites = Sites(self.definitions)
        self.collectives = CollectiveLog(self.definitions)
        self.memory, self.gc_clock = MemoryGauge(), GcClock()
        self.timelines: dict[int, Timeline] = {}  # by thread; a prefetcher's, say, has none
        self.signal: tuple[str, int] | None = None  # the latest that was handled, and when in ms
        self.is_on = True

    def own_timeline(self) -> Timeline:
        if (timeline := self.timelines.get(get_ident())) is None:
            timeline = self.timelines[get_ident()] = Timeline(self.memory, self.gc_clock)
        return timeline

    def move_here(self, track: Track) -> Timeline:
        timeline = self.own_timeline()
        timeline.add(track)
        return timeline

    def timeline_served(self) -> Timeline | None:
        """On a GPU, autograd's own thread runs a backward pass while the caller's is blocked."""
        timeline = self.timelines.get(get_ident())
        if timeline is None and torch._C._current_graph_task_id() != -1:
            return next((t for t in list(self.timelines.values()) if t.backward_depth), None)
        return timeline

    def site_of_call(self, timeline: Timeline | None, phase: str | None = None) -> int:
        """The calling thread's site, or the training thread's if the caller runs no user code."""
        if timeline is None:
            return self.sites.of(sys._getframe(), "other", {})
        phase = phase or timeline.phase.name
        site = self.sites.of(sys._getframe(), phase, timeline.loop_code)
        if timeline.thread != get_ident() and self.sites.is_foreign(site):
            site = self.sites.of(frame_of(timeline.thread), phase, {})
        return site

    def turn_off(self) -> None:
        """From now on the probes only pass calls through."""
        self.is_on = False
        self.timelines.clear()
