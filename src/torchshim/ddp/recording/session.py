"""One process's recording into one folder: its rank, sites, collectives and models."""

from __future__ import annotations

import errno
import os
import threading
import weakref
from pathlib import Path
from typing import Any

import torch.distributed as dist

from torchshim.ddp.recording import failure, identity, instruments, process
from torchshim.ddp.recording.collective_log import Entry, Ring
from torchshim.ddp.recording.ending import end_marker
from torchshim.ddp.recording.identity import Place
from torchshim.ddp.recording.record_file import Maps, RecordFile, uptime_ms
from torchshim.ddp.recording.stack_sampler import StackSampler
from torchshim.ddp.recording.timeline import Track
from torchshim.ddp.recording.watch import Watch

# How many collectives to copy to the main file. The ring's file is deleted at the end, and a user
# may forget to copy it while the job hangs.
_COLLECTIVES_AT_A_GOOD_END = 16
_COLLECTIVES_IN_TROUBLE = 256


class Session:
    """It writes nothing until `open` is called. After `give_up` it writes nothing more."""

    def __init__(self, folder: Path, hang_after: float | None, launch: str | None = None) -> None:
        self.folder, self.hang_after, self._launch = folder, hang_after, launch
        self.place: Place | None = None
        self.run = identity.new_run_id()
        self.recordings: list[Recording] = []
        self.has_failed = False
        self.file: RecordFile | None = None
        self._ring: Ring | None = None
        self._world: weakref.ref[Any] | None = None  # the process group that it has joined
        self._defined: dict[int, int] = {}  # how many definitions each file has, by its id
        self.instruments = instruments.acquire()
        self.seen, self.watchdog = self.instruments.seen, self.instruments.watchdog
        failure.handlers.append(self.give_up)
        with self.watchdog.lock:
            self.watchdog.checks.append(self._check_file)
        self.seen.collectives.listeners.append(self._log_collective)

    @property
    def maps(self) -> Maps:
        """Substitutes for DDP's maps, so that a rank without a DDP model gives a snapshot too."""
        assert self.place is not None
        return {}, {**self.place._asdict(), "iteration": 0}

    @property
    def has_peers(self) -> bool:
        return self.place is not None and self.place.world_size > 1

    def is_over(self) -> bool:
        """Once its process group is destroyed a job has done training, whatever it does next."""
        return self._world is not None and not dist.is_initialized()

    def open(self, place: Place) -> None:
        """Starts the process's recording, or a new one if its rank or world size has changed."""
        with self.watchdog.lock:
            if self.has_failed or (place == self.place and not self.is_over()):
                return
            self._close_files(None, {"continued": True})
            self.place, self.run, self._world = place, identity.new_run_id(), None
            self.folder.mkdir(parents=True, exist_ok=True)
            name = f"rank{place.rank}.{os.urandom(3).hex()}.collectives"
            self._ring = Ring(self.folder / name, self.give_up)
            self.file = self._new_file(
                self.maps,
                process=process.own_name(),
                launch=self._launch,
                rendezvous=identity.rendezvous(),
                ring=[name, self._ring.inode],
                stacks=self.hang_after and self.watchdog.keep_stacks(self.folder, place.rank),
                hang_after_s=self.hang_after,
            )

    def join(self) -> None:
        """Takes the rank from the process group, and the run's id from the other ranks."""
        world = dist.group.WORLD
        if self.has_failed or (self._world is not None and self._world() is world):
            return
        run = identity.shared_run_id()
        with self.watchdog.lock:
            if self._world is not None:
                self.place = None  # a new process group is a new run
            self.open(Place(dist.get_rank(), dist.get_world_size()))
            self.seen.collectives.enter_world(world)
            self._world, self.run = weakref.ref(world), run or self.run
            if run is not None and self.file is not None:
                self.file.add({"joined": run})

    def _new_file(self, maps: Maps, **description: object) -> RecordFile:
        assert self.place is not None
        path = self.folder / f"rank{self.place.rank}.jsonl"
        return RecordFile(path, maps, self.give_up, run=self.run, **description)

    def begin(self, track: Track, maps: Maps, **description: object) -> Recording | None:
        """Starts the recording of a model. None once recording has failed."""
        self._check_file()
        if self.file is None or self.place is None or self.has_failed:
            return None
        self.instruments.probes.time_our_loaders()
        about = {"of": self.file.id, "global_rank": self.place.rank, **description}
        self.recordings.append(Recording(self, track, self._new_file(maps, **about)))
        return self.recordings[-1]

    def write_definitions(self) -> None:
        """Writes the new sites and channels. Call it before writing a line that refers to them.

        Two threads may both write one, which does no harm.
        """
        if (file := self.file) is not None:
            first = self._defined.get(file.id, 0)
            for number, definition in enumerate(self.seen.definitions[first:], first + 1):
                file.add(definition)
                self._defined[file.id] = number

    def write_latest_collectives(self, count: int = _COLLECTIVES_IN_TROUBLE) -> None:
        if self.file is not None and (latest := list(self.seen.collectives.latest)[-count:]):
            self.file.add({"collectives": latest})

    def _log_collective(self, entry: Entry) -> None:
        if (ring := self._ring) is not None:
            self.write_definitions()
            ring.write(entry)

    def _check_file(self) -> None:
        try:
            if (file := self.file) is not None and file.is_deleted:
                raise FileNotFoundError(errno.ENOENT, "its file was deleted")
        except OSError as error:
            self.give_up(error)

    def give_up(self, error: Exception) -> None:
        """Stops recording. It deletes the ring, which tells a reader that the job may go on."""
        failure.reraise_if_the_jobs(error)
        if self.has_failed:
            return
        self.has_failed = True
        for file in (self.file, *(recording.file for recording in self.recordings)):
            if file is not None:
                file.close()
        if self._ring is not None:
            self._ring.close()
        reason = getattr(error, "strerror", None) or repr(error)
        failure.warn(f"torchshim stopped recording to {self.folder} ({reason}); training goes on")

    def _close_files(self, error: BaseException | None, more: dict[str, Any]) -> None:
        self._check_file()
        for recording in list(self.recordings):
            recording.end(error)
        end = end_marker(error, self.seen.signal)
        if "exception" in end:
            self.write_latest_collectives()
        else:
            self.write_latest_collectives(_COLLECTIVES_AT_A_GOOD_END)
        file, ring, self.file, self._ring = self.file, self._ring, None, None
        if file is not None:
            file.note(end | more, self.maps if "exception" in end else None)
            file.close()
        if ring is not None:
            ring.close()

    @failure.guarded
    def close(self, error: BaseException | None) -> None:
        try:
            with self.watchdog.lock:
                self.watchdog.checks.remove(self._check_file)
                self.seen.collectives.listeners.remove(self._log_collective)
                self._close_files(error, {})
        finally:
            failure.handlers.remove(self.give_up)
            instruments.release(self.instruments)


class Recording:
    """One model's steps, stack samples and notes of no progress, in one file."""

    def __init__(self, session: Session, track: Track, file: RecordFile) -> None:
        self.track, self.file, self._session = track, file, session
        self._thread = threading.get_native_id()
        _, self._cpu_wait_s = process.scheduler_seconds(self._thread)
        self._sampler = StackSampler(track, self._write_samples, uptime_ms())
        self._watch: Watch | None = None

    def start(self) -> None:
        """Call it once the track has a timeline."""
        session, watchdog = self._session, self._session.watchdog
        with watchdog.lock:
            watchdog.samplers.append(self._sampler)
            if session.hang_after is not None:
                self._watch = Watch(session.hang_after, self.track, self._note, session.is_over)
                watchdog.watches.append(self._watch)
            watchdog.wake()

    def _write_samples(self, line: dict[str, Any]) -> None:
        self._session.write_definitions()
        self.file.add(line)

    def _note(self, fields: dict[str, Any], maps: Maps | None = None) -> None:
        self._sampler.flush()
        if "threads" in fields:
            self._session.write_latest_collectives()
        waited = process.scheduler_seconds(self._thread)[1] - self._cpu_wait_s
        self.file.note({"cpu_wait_ms": max(0, round(waited * 1000)), **fields}, maps)

    def end(self, error: BaseException | None, maps: Maps | None = None) -> None:
        """`maps` are DDP's last ones, if the job failed or DDP has logged a new error."""
        session, watchdog = self._session, self._session.watchdog
        with watchdog.lock:
            if self not in session.recordings:
                return
            session.recordings.remove(self)
            watchdog.samplers[:] = [s for s in watchdog.samplers if s is not self._sampler]
            watchdog.watches[:] = [w for w in watchdog.watches if w is not self._watch]
            self._note(end_marker(error, session.seen.signal) | self.track.position, maps)
            self.file.close()
