"""Reads from /proc whether a process still runs, and what it uses."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path


def _machine() -> str:
    """An id that changes with a reboot, and differs between PID namespaces."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{boot[:8]}-{os.stat('/proc/self/ns/pid').st_ino}"


def _status(pid: int | str) -> list[str]:
    """The fields of `stat` from the process's state on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def own_name() -> str | None:
    try:
        return f"{_machine()}/{os.getpid()}/{_status('self')[19]}"
    except OSError:
        return None


def state_of(name: str | None) -> str | None:
    """Linux's letter, such as "R" for computing, or "" if it has ended. None on another machine."""
    try:
        machine, pid, started = (name or "").split("/")
        if machine != _machine():
            return None
    except (OSError, ValueError):
        return None
    try:
        status = _status(int(pid))
    except (OSError, ValueError):
        return ""
    return status[0] if status[19] == started and status[0] not in "ZX" else ""


def scheduler_seconds(thread: int) -> tuple[float, float]:
    """How long a thread of this process has run, and has waited for a core. Zero if unknown."""
    try:
        ran, waited, _ = Path(f"/proc/self/task/{thread}/schedstat").read_text().split()
    except OSError:
        return 0, 0
    return int(ran) / 1e9, int(waited) / 1e9


def transferred_bytes(thread: int) -> int:
    """What a thread of this process has read and written. Zero if unknown."""
    try:
        words = Path(f"/proc/self/task/{thread}/io").read_text().split()
    except OSError:
        return 0
    return int(words[1]) + int(words[3])


def _local_rank(pid: int | str) -> list[bytes]:
    variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    return [variable for variable in variables if variable.startswith(b"LOCAL_RANK=")]


def helpers_cpu_seconds(pid: int | str = "self") -> float:
    """The CPU time of the process's descendants, apart from other ranks that it has started."""
    seconds = 0.0
    with contextlib.suppress(OSError):
        seconds += sum(map(int, _status(pid)[13:15])) / os.sysconf("SC_CLK_TCK")
        own_rank = [f"LOCAL_RANK={os.environ.get('LOCAL_RANK')}".encode()]
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in listing.read_text().split():
                if _local_rank(child) in ([], own_rank):
                    seconds += sum(map(int, _status(child)[11:13])) / os.sysconf("SC_CLK_TCK")
                    seconds += helpers_cpu_seconds(child)
    return seconds


class MemoryGauge:
    """The process's own resident memory. Mapped files are left out, as the system can drop them."""

    def __init__(self) -> None:
        self._page_kib = os.sysconf("SC_PAGESIZE") // 1024
        self._descriptor: int | None = None
        with contextlib.suppress(OSError):
            self._descriptor = os.open("/proc/self/statm", os.O_RDONLY)

    def kib(self) -> int:
        if self._descriptor is None:
            return 0
        _, resident, shared, _ = os.pread(self._descriptor, 100, 0).split(None, 3)
        return max(0, int(resident) - int(shared)) * self._page_kib

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
