"""Naming a process so that a reader on the same machine can tell whether it still runs."""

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
