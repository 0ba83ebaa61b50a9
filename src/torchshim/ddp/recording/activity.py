"""Telling long work from a hang, when no training step begins."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import torch

from torchshim.ddp.recording import process
from torchshim.ddp.recording.bytecode import Loop, loops_around
from torchshim.ddp.recording.stacks import Origin, origin_of
from torchshim.ddp.recording.timeline import Timeline

_COMPILER = re.compile(
    r"/torch/(_dynamo/convert_frame|_inductor/(compile_fx|async_compile|codecache)"
    r"|_inductor/runtime/(benchmarking|coordinate_descent_tuner))\.py$"
)
# Shares of one core. A loop that only polls stays far below them.
_OWN_CPU = 0.1
_HELPERS_CPU = 0.25
_BYTES_A_SECOND = 16 * 1024


class _Usage(NamedTuple):
    at: float
    own_cpu: float
    helpers_cpu: float
    transferred: int


def _walk(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _innermost_loop(frames: list[FrameType], timeline: Timeline) -> Loop | None:
    """The innermost loop around the thread. None for the training loop, which steps measure."""
    for frame in frames:
        for loop in loops_around(frame.f_code, frame.f_lasti):
            _, offset = timeline.loop_code.get(id(frame.f_code), (None, -1))
            return None if offset in loop.offsets else loop
    return None


class Activity:
    """Watches one thread for as long as it makes no progress. For the watchdog's thread only."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._usage = self._measured()
        self._place: object = None
        self._lines: set[object] = set()

    @property
    def _uses_gpu(self) -> bool:
        """On a GPU, threads spin while they wait in CUDA or NCCL, so CPU use proves no work."""
        return self._timeline.device_clock is not None or torch.cuda.is_initialized()

    def _measured(self) -> _Usage:
        timeline = self._timeline
        own, _ = process.scheduler_seconds(timeline.native_thread)
        helpers = process.helpers_cpu_seconds()
        if not self._uses_gpu:
            helpers += time.process_time() - time.thread_time() - own
        transferred = process.transferred_bytes(timeline.native_thread)
        return _Usage(time.monotonic(), own, helpers, transferred)

    def since_last_look(self, frame: FrameType | None) -> str | None:
        """Returns "compiling" or "working", or None if the thread shows no sign of work."""
        frames = list(_walk(frame))
        places = [(f.f_code.co_filename, f.f_lineno) for f in frames]
        running = [f.f_code.co_filename for f in frames if f.f_code.co_name != "<module>"]
        loop = _innermost_loop(frames, self._timeline)
        del frame, frames  # they would keep the job's tensors alive
        before, self._usage = self._usage, self._measured()
        seconds, own_cpu, helpers_cpu, transferred = (
            now - then for now, then in zip(self._usage, before, strict=True)
        )
        line = tuple(place for place in places if origin_of(place[0]) is Origin.USER)
        is_new_line = bool(self._lines) and line not in self._lines
        has_moved, self._place = self._place not in (None, places), places
        self._lines.add(line)
        if any(map(_COMPILER.search, running)):
            return "compiling"
        if loop is not None and loop.is_empty:
            return None
        computes = own_cpu > _OWN_CPU * seconds
        iterates = loop is not None and loop.is_for and own_cpu > 0
        if computes and self._uses_gpu and not has_moved:
            computes = iterates = False
        is_working = (
            computes
            or iterates
            or (is_new_line and (loop is None or loop.is_for))
            or helpers_cpu > _HELPERS_CPU * seconds
            or transferred > _BYTES_A_SECOND * seconds
        )
        return "working" if is_working else None
