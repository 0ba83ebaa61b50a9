"""Each rank's latest collectives, in a file that survives an abort."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from torchshim.ddp.recording.descriptor import Descriptor

Entry = tuple[int, int, int, str, int, int, int]
"""Its number, channel, position in the channel, operation, bytes, root and site."""

_SLOTS = 1024
_SLOT_BYTES = 96
_ENTRY = '[%d,%d,%d,"%s",%d,%d,%d]'


class Ring:
    """A file of `_SLOTS` lines, of which each entry overwrites the oldest.

    It is written with `pwrite` and not memory-mapped. Both survive a kill, but a full disk or a
    truncated file gives an error here, where a mapping would end the job with SIGBUS.
    """

    def __init__(self, path: Path, on_failure: Callable[[OSError], None]) -> None:
        self.path, self._on_failure = path, on_failure
        number = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        self._descriptor: Descriptor | None = Descriptor(number, on_failure)
        self.inode = os.fstat(number).st_ino

    def write(self, entry: Entry) -> None:
        line = (_ENTRY % entry).ljust(_SLOT_BYTES - 1) + "\n"
        try:
            if (file := self._descriptor) is not None:
                os.pwrite(file.number, line.encode(), entry[0] % _SLOTS * _SLOT_BYTES)
        except OSError as error:
            self._on_failure(error)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a ring that is left behind does no harm
            self.path.unlink()
        self._descriptor = None


class CollectiveLog:
    """Counts the calls in each channel: a process group, or the messages from one rank to another.

    Calls at the same position in a channel must match. A backend's own sequence numbers would not
    do, as gloo's also count each rank's sends and receives.
    """

    def __init__(self, definitions: list[dict[str, Any]]) -> None:
        self.latest: collections.deque[Entry] = collections.deque(maxlen=_SLOTS)
        self.listeners: list[Callable[[Entry], None]] = []
        self.reduced_bytes = 0  # by the script's own all-reduces and reduce-scatters
        self.model_calls = 0  # messages, and calls inside a forward or backward pass
        # Returns the last step's gradient, to see if it is reduced late.
        self.watched: Callable[[], Any] | None = None
        self.is_watched_reduced = False
        self._definitions = definitions
        self._channels: dict[object, int | None] = {}
        self._positions: list[itertools.count[int]] = []
        self._numbers = itertools.count()
        self._world: weakref.ref[Any] | None = None
        self._lock = threading.RLock()

    def enter_world(self, world: Any) -> None:
        """After a new `init_process_group`, the old names stand for other groups."""
        if self._world is not None and self._world() is not world:
            self._channels.clear()
            self.latest.clear()
        self._world = weakref.ref(world)

    def channel(self, group: Any, route: tuple[int, int] | None = None) -> int | None:
        """`route` is a message's source and destination in the group; -1 is any source.

        None for a group that `torch.distributed` does not know.
        """
        try:
            key = group.group_name, route
        except RuntimeError:  # it has no name
            return None
        if key not in self._channels:
            with self._lock:
                self._channels[key] = self._channels.get(key) or self._define(group, route)
        return self._channels[key]

    def _define(self, group: Any, route: tuple[int, int] | None) -> int | None:
        try:
            members = dist.get_process_group_ranks(group)
        except (KeyError, ValueError):
            return None
        definition = {"channel": len(self._positions) + 1, "group": group.group_name}
        if route is not None:
            if max(route) >= len(members):
                return None  # torch is about to refuse the call
            definition["route"] = [members[rank] if rank >= 0 else -1 for rank in route]
        elif len(members) < dist.get_world_size():
            definition["ranks"] = members
        self._definitions.append(definition)
        self._positions.append(itertools.count())
        return len(self._positions)

    def add(self, channel: int, operation: str, size: int, root: int, site: int) -> None:
        position = next(self._positions[channel - 1])
        entry = next(self._numbers), channel, position, operation, size, root, site
        self.latest.append(entry)
        for listener in self.listeners:
            listener(entry)
