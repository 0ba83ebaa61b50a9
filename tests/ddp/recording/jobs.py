"""Starting real gloo jobs on loopback.

A test of a live job must pass on a loaded machine. It may assert what does not depend on timing, or
a lower bound on a time. Test verdicts on stored or simulated recordings, or with `FakeClock`.
"""

import contextlib
import io
import json
import math
import os
import re
import signal
import subprocess
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from support import TIMEOUT, torchrun
from warm import warm_python

from torchshim import cli, ddp

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
JOB = Path(__file__).with_name("faulty_job.py")
HANG_AFTER = 0.25  # for a job that is meant to get stuck
DEADLINE = 120


def job_python():
    """A warm Python that has also imported what every recorded process imports."""
    modules = (
        "cli",
        "ddp.recording.process_recorder",
        "data.dropin.loader",
        "data.dropin.reading_mode",
    )
    return warm_python(*(f"torchshim.{name}" for name in modules))


def run_ddp(*arguments, status=0):
    """Runs `torchshim ddp` in this process, which is much faster than starting one."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
        mock.patch.object(cli.ddp, "_QUIET_SECONDS", math.inf),  # a slow read prints its progress
    ):
        found = cli.main(["ddp", *map(str, arguments)])
    assert found == status, out.getvalue() + err.getvalue()
    return subprocess.CompletedProcess(arguments, found, out.getvalue(), err.getvalue())


def record(ranks, folder, *faults, **options):
    command = "-m", "torchshim", "record", "--out", folder, JOB, *faults
    return torchrun(ranks, *command, python=job_python(), **options)


@contextlib.contextmanager
def running(ranks, folder, *arguments, hang_after=60, flags=(), env=()):
    """Records Python with those arguments, once for each rank. Nothing ends a survivor.

    With no ranks it is one process that knows of no others.
    """
    # The launcher holds the store, as torchrun does, so no other program can take its port.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    meeting["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    places = [
        {**meeting, "RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
        for rank in range(ranks)
    ]
    command = [job_python(), "-m", "torchshim", "record", "--out", folder, *flags, "--hang-after"]
    processes = [
        subprocess.Popen(
            list(map(str, [*command, hang_after, "--", job_python(), *arguments])),
            env=os.environ | LOOPBACK | place | dict(env),
            preexec_fn=os.setpgrp,  # a warm Python cannot join another session
        )
        for place in places or [{}]
    ]
    try:
        yield processes
    finally:
        kill(*processes)


def kill(*leaders, ending=signal.SIGKILL):
    """Ends those process groups, and waits for every member: a warm Python has a second one."""
    groups = {leader.pid for leader in leaders if leader.poll() is None}
    # All are stopped first, so that none lives to see another one end.
    for number in (signal.SIGSTOP, ending, signal.SIGCONT):
        for group in groups:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, number)
    for leader in leaders:
        leader.wait(TIMEOUT)
    wait_for(lambda: groups.isdisjoint(living_groups()))


def living_groups():
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            state, _, group, *_ = Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()
            if state not in "ZX":
                yield int(group)


def statuses_of(processes):
    return [process.wait(TIMEOUT) for process in processes]


def run_to_the_end(ranks, folder, *arguments, **options):
    """Gives the ranks' exit statuses."""
    with running(ranks, folder, *arguments, **options) as processes:
        return statuses_of(processes)


def wait_for(read, expected=True):
    """Polls until `read()` gives `expected`. Before that, a slow start can look like any hang."""
    deadline = time.monotonic() + DEADLINE
    while (found := read()) != expected:
        assert time.monotonic() < deadline, f"expected {expected!r}, but still found {found!r}"
        time.sleep(0.05)


def lines_of(path):
    """The complete lines of a rank's file, which may still be growing."""
    text = path.read_text() if path.exists() else ""
    return list(map(json.loads, text.split("\n")[:-1]))


def records_so_far(folder):
    try:
        return ddp.read(folder)
    except (FileNotFoundError, ValueError):
        return []


def errors_in(folder):
    return [f for f in ddp.diagnose(records_so_far(folder)) if f.severity == "error"]


def blamed_in(folder):
    return [(finding.kind, finding.ranks, finding.line) for finding in errors_in(folder)]


def report_on(folder):
    """The jobs in the JSON report by their models, each with its findings."""
    report = json.loads(run_ddp(folder, "--json").stdout)
    jobs = {job["model"]: job | {"findings": []} for job in report["jobs"]}
    for finding in report["findings"]:
        jobs[finding["model"]]["findings"].append(finding)
    return jobs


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
