"""What Linux tells of a process: whether it still runs, and whether it lacks a core."""

from __future__ import annotations

import os
from pathlib import Path


def _machine() -> str:
    """Changes with a reboot, and differs between containers that number processes apart."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{boot[:8]}-{os.stat('/proc/self/ns/pid').st_ino}"


def _start_time(pid: int) -> str | None:
    state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return None if state in "ZX" else fields[18]


def own_name() -> str | None:
    try:
        return f"{_machine()}/{os.getpid()}/{_start_time(os.getpid())}"
    except OSError:
        return None


def cpu_wait_ms(thread: int) -> int:
    """How long a thread of this process has been ready to run with no core free. 0 if unknown."""
    try:
        return int(Path(f"/proc/self/task/{thread}/schedstat").read_text().split()[1]) // 10**6
    except OSError:
        return 0


def is_running(name: str | None) -> bool | None:
    """None if the process ran on another machine."""
    try:
        machine, pid, started = (name or "").split("/")
        if machine != _machine():
            return None
    except (OSError, ValueError):
        return None
    try:
        return _start_time(int(pid)) == started
    except (OSError, ValueError):
        return False
