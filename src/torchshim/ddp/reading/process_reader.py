"""The lines that a process's recordings share in format 3: sites, channels and collectives."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import Any

from torchshim.ddp.reading.checks import Damage, checked_field, checked_frames
from torchshim.ddp.reading.history import Call, Channel, History, Process, Site
from torchshim.ddp.reading.stack_dumps import read_stack_dump
from torchshim.ddp.recording import process
from torchshim.ddp.recording.record_format import HEARTBEAT_SECONDS

_UNKNOWN_SITE = Site("other", ())
_ENTRY_TYPES = [int, int, int, str, int, int, int]
_MAX_RING_BYTES = 1 << 20
_SILENCE_SECONDS = 3 * HEARTBEAT_SECONDS


def _is_entry(entry: Any) -> bool:
    return isinstance(entry, list) and list(map(type, entry)) == _ENTRY_TYPES


def _ranks(record: dict[str, Any], key: str, line: int) -> tuple[int, ...] | None:
    ranks = checked_field(record, key, list, line)
    if ranks is None:
        return None
    is_right = {*map(type, ranks)} == {int} and (key != "route" or len(ranks) == 2)
    if not is_right or min(ranks[key == "route" :]) < 0:
        raise Damage(line, f"{key} must be a list of ranks")
    return tuple(ranks)


class ProcessReader:
    """Reads one process's lines. Format 2 has none: each recording describes its own process."""

    def __init__(self, header: dict[str, Any], line: int, path: Path) -> None:
        self.process: Process | None = None
        if header["version"] >= 3:
            texts = (checked_field(header, key, str, line) for key in ("launch", "rendezvous"))
            self.process = Process(*texts)
        self.run: str | None = None  # the id of the run that the process has joined
        self.hang_after_s = checked_field(header, "hang_after_s", float, line)
        self._path = path
        self._stacks = path.parent / Path(checked_field(header, "stacks", str, line) or "").name
        name, inode = [*(checked_field(header, "ring", list, line) or ()), None, None][:2]
        self._ring = path.parent / Path(str(name)).name
        # Check this before reading the rest, or a process that ends meanwhile would look killed.
        self._state = process.state_of(checked_field(header, "process", str, line))
        # The ring is deleted if recording fails, and a copy of it has another inode.
        self._is_original = self._ring.is_file() and os.stat(self._ring).st_ino == inode
        self._channels: dict[int, Channel] = {}
        self._entries: dict[int, list[Any]] = {}
        self._is_complete = False
        # Read the ring first: a process that ends meanwhile moves its calls from there to the file.
        self._read_ring()

    def take(self, record: dict[str, Any], line: int) -> bool:
        """Says whether the line is one of the process's."""
        if self.process is None:
            return False
        if "site" in record:
            phase, role = (checked_field(record, key, str, line) for key in ("phase", "role"))
            flags = (
                bool(record.get(key)) for key in ("framework", "after_loop", "could_be_native")
            )
            site = Site(phase or "other", tuple(checked_frames(record, line)), role, *flags)
            self.process.sites[checked_field(record, "site", int, line)] = site
        elif "channel" in record:
            route = _ranks(record, "route", line)
            ranks = route or _ranks(record, "ranks", line)
            channel = Channel(checked_field(record, "group", str, line) or "", ranks, bool(route))
            self._channels[checked_field(record, "channel", int, line)] = channel
        elif "collectives" in record:
            entries = checked_field(record, "collectives", list, line) or []
            if not all(map(_is_entry, entries)):
                raise Damage(line, "collectives must be a list of the recorder's entries")
            self._entries.update((entry[0], entry) for entry in entries)
        elif "joined" in record:
            self.run, self.process.has_joined = checked_field(record, "joined", str, line), True
        else:
            return False
        return True

    def _read_ring(self) -> None:
        """Skips broken lines, which were being overwritten while the file was read or copied."""
        try:
            with self._ring.open(encoding="utf-8-sig", errors="replace") as file:
                lines = file.read(_MAX_RING_BYTES).splitlines()
        except (FileNotFoundError, IsADirectoryError):
            return
        for text in filter(str.strip, lines):
            try:
                entry = json.loads(text.strip().strip("\0"))
            except (ValueError, RecursionError):
                continue
            if _is_entry(entry):
                self._entries[entry[0]] = entry

    def _complete_calls(self) -> None:
        if self.process is None or self._is_complete:
            return
        self._is_complete = True
        latest: list[Call] = []
        numbers = sorted(self._entries, reverse=True)
        for age, number in enumerate(numbers):
            _, channel, position, operation, size, root, site = self._entries[number]
            if number != numbers[0] - age:
                break  # the older ones are from an earlier hang
            # A copy of the ring may be newer than that of the file.
            if channel in self._channels:
                place = self.process.sites.get(site, _UNKNOWN_SITE)
                latest.append(Call(self._channels[channel], position, operation, size, root, place))
        self.process.calls, self._entries = latest[::-1], {}

    def complete(self, history: History) -> None:
        """Adds the calls and, if the recording has not ended, the stack dump and process state."""
        self._complete_calls()
        history.process, history.hang_after_s = self.process, self.hang_after_s
        if history.end is not None:
            return
        read_stack_dump(self._stacks, history)
        if self._state is not None:
            history.is_running, history.is_computing = bool(self._state), self._state == "R"
            history.may_be_cut = self.process is not None and not self._is_original
            return
        # The other host's clock may be off. The file's modification time is valid only if the file
        # is not a copy.
        written = [history.started_ns / 1e9 + history.last_ms / 1e3]
        written += [self._path.stat().st_mtime] * self._is_original
        is_recent = time.time() - max(written) < _SILENCE_SECONDS
        history.is_running = is_recent and not history.was_signalled
        history.may_be_cut = not self._is_original
