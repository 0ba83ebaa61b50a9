"""Starting real gloo jobs on loopback."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from support import TIMEOUT, torchrun, wait_until
from warm import warm_python

from torchshim import ddp

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
JOB = Path(__file__).with_name("faulty_job.py")


def record(ranks, folder, *faults, **options):
    return torchrun(ranks, "-m", "torchshim", "record", "--out", folder, JOB, *faults, **options)


@contextlib.contextmanager
def running(ranks, folder, *arguments, hang_after=60, flags=()):
    """Records Python with those arguments, once for each rank. Nothing ends a survivor.

    With no ranks it is one process that knows of no others.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    places = [
        {**meeting, "RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
        for rank in range(ranks)
    ]
    command = [sys.executable, "-m", "torchshim", "record", "--out", folder, *flags, "--hang-after"]
    processes = [
        subprocess.Popen(
            list(map(str, [*command, hang_after, "--", warm_python(), *arguments])),
            env=os.environ | LOOPBACK | place,
            preexec_fn=os.setpgrp,  # a warm Python cannot join another session
        )
        for place in places or [{}]
    ]
    try:
        yield processes
    finally:
        kill(*processes)


def kill(*leaders):
    """Ends those process groups, and waits for every member: a warm Python has a second one."""
    groups = {leader.pid for leader in leaders if leader.poll() is None}
    for group in groups:
        os.killpg(group, signal.SIGKILL)
    for leader in leaders:
        leader.wait()
    wait_until(lambda: groups.isdisjoint(living_groups()))


def living_groups():
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            state, _, group, *_ = Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()
            if state not in "ZX":
                yield int(group)


def run_to_the_end(ranks, folder, *arguments, **options):
    """Gives the ranks' exit statuses."""
    with running(ranks, folder, *arguments, **options) as processes:
        return [process.wait(TIMEOUT) for process in processes]


def records_so_far(folder):
    try:
        return ddp.read(folder)
    except (FileNotFoundError, ValueError):
        return []


def errors_in(folder):
    return [f for f in ddp.diagnose(records_so_far(folder)) if f.severity == "error"]


def injected(findings):
    """Leaves out what a busy host really adds to a live job: pauses and a slow network."""
    hosts = ("stall", "drift", "comm_bound", "rotating_straggler")
    return [finding for finding in findings if finding.kind not in hosts]


def wait_for_error(folder, line):
    """Gives the errors once one names that line. On a busy machine, a start can seem to hang.

    They come from the very reading that named it, since the next reading of a live job may differ.
    """
    errors = []

    def names_the_line():
        errors[:] = errors_in(folder)
        return any(finding.line == line for finding in errors)

    with contextlib.suppress(AssertionError):
        wait_until(names_the_line)
    return errors


def marked_line(script, word):
    """The number of the line whose comment has that word. `script` is a path or a text."""
    text = script.read_text() if isinstance(script, Path) else script
    marker = re.compile(rf"  # (\w+, )*{word}(, \w+)*$")
    (number,) = (n for n, line in enumerate(text.splitlines(), 1) if marker.search(line))
    return number


def single_rank_model(module=None, **options):
    os.environ.update(LOOPBACK)
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return torch.nn.parallel.DistributedDataParallel(module or torch.nn.Linear(2, 2), **options)


def train(model, steps):
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
