"""Real jobs of three ranks, of which the last hangs, dies or leaves."""

import json
import os
import signal
import subprocess
import sys

import pytest
from ddp.recording import faulty_job
from ddp.recording.jobs import JOB, LOOPBACK, kill, record
from support import TIMEOUT, line_of, wait_until
from warm import warm_python

from torchshim import ddp
from torchshim.ddp.recording.signal_stacks import SignalStacks

# Forked ranks start in a fraction of the time, and nothing ends the survivors.
FORKER = """
import os, sys, torch.distributed as dist
sys.path.insert(0, os.path.dirname(sys.argv[1]))
import faulty_job

for rank in range(3):
    if os.fork() == 0:
        store = dist.FileStore(sys.argv[2], 3)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
        faulty_job.train(sys.argv[3])
        dist.destroy_process_group()
        os._exit(0)
for rank in range(3):
    os.wait()
"""
HANG = f"{JOB}:{line_of(faulty_job.pause, 'where it hangs')}"


@pytest.fixture
def start(tmp_path):
    jobs = []

    def started(fault, hang_after="1"):
        command = [sys.executable, "-m", "torchshim", "record", "--out", tmp_path / "run"]
        program = [warm_python(), "-c", FORKER, JOB, tmp_path / "store", fault]
        jobs.append(
            subprocess.Popen(
                [*command, "--hang-after", hang_after, "--", *program],
                env=os.environ | LOOPBACK,
                preexec_fn=os.setpgrp,  # a warm Python cannot join another session
            )
        )
        return jobs[-1]

    yield started
    kill(*jobs)


def state(folder):
    try:
        records = ddp.read(folder)
    except (FileNotFoundError, ValueError):
        return None, [], 0
    findings = [finding for finding in ddp.diagnose(records) if finding.severity == "error"]
    return ddp.summarize(records)[0].status, findings, max(s.iteration for s in records)


def wait_until_stuck(folder):
    """On a busy machine, a first step can outlast `hang_after` too."""

    def is_stuck():
        status, _, iteration = state(folder)
        return status == "stopped" and iteration >= faulty_job.FATAL_STEP - 2

    wait_until(is_stuck)


def assert_blames_the_last_rank(folder, words, kinds=("stopped",)):
    status, findings, _ = state(folder)
    assert (status, [(f.kind, f.ranks) for f in findings]) == ("stopped", [(k, [2]) for k in kinds])
    assert findings[0].evidence["last_step"] == faulty_job.FATAL_STEP - 1
    assert words in findings[0].message


@pytest.mark.parametrize(
    "fault, words",
    [
        ("hang_norm_accum", HANG),
        ("freeze", f"{JOB}:{line_of(faulty_job.go_wrong, 'GIL')}"),
        ("uneven", "left the loop"),
        ("skip_backward_once", "In step 3 it ran more forward passes"),
        ("last_save", HANG),
    ],
)
def test_a_job_is_read_while_it_is_stuck_and_after_it_is_killed(start, tmp_path, fault, words):
    job = start(fault)
    wait_until_stuck(tmp_path / "run")
    assert_blames_the_last_rank(tmp_path / "run", words)
    kill(job)
    assert_blames_the_last_rank(tmp_path / "run", words)
    if fault.startswith("hang"):
        notes = map(json.loads, (tmp_path / "run" / "rank2.jsonl").read_text().splitlines())
        (threads,) = (note["threads"] for note in notes if "threads" in note)
        assert {name.split(" (")[0] for name in threads} == {"MainThread", "torchshim watchdog"}


@pytest.mark.parametrize(
    "fault, words, kinds",
    [
        ("kill", "died", ["stopped"]),
        ("raise", "ConnectionResetError", ["stopped", "error"]),
        ("uneven_exit", "left the loop", ["stopped"]),
    ],
)
def test_the_survivors_are_not_blamed(start, tmp_path, fault, words, kinds):
    start(fault, "100").wait(TIMEOUT)
    assert_blames_the_last_rank(tmp_path / "run", words, kinds)


def test_the_one_rank_that_skips_a_collective_is_blamed(start, tmp_path):
    start("skip_barrier")
    wait_until_stuck(tmp_path / "run")
    (finding,) = state(tmp_path / "run")[1]
    assert finding.ranks == [2] and "skipped collective" in finding.message


def test_a_hang_that_a_timeout_ends_before_the_watchdog_is_due(tmp_path):
    record(3, tmp_path, "hang", status=1, env={"GROUP_TIMEOUT": 6})
    assert_blames_the_last_rank(tmp_path, HANG)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_job_that_is_ended_whole_has_no_culprit(start, tmp_path, ending):
    job = start("starved_badly", "100")
    wait_until(lambda: state(tmp_path / "run")[2] > 5)
    assert state(tmp_path / "run")[:2] == ("running", [])
    for number in (signal.SIGSTOP, ending, signal.SIGCONT):
        os.killpg(job.pid, number)
    wait_until(lambda: state(tmp_path / "run")[0] == "stopped")
    assert state(tmp_path / "run")[1] == []


@pytest.mark.isolated
def test_a_dump_is_erased_only_once_the_process_has_outlived_it(tmp_path):
    stacks = SignalStacks(tmp_path / "stacks")
    kept = []
    for written in ("one thread,", "the next", "", "the same size again", ""):
        with stacks.path.open("a") as file:
            file.write(written)
        stacks.erase_outlived()
        kept.append(stacks.path.read_text())
    stacks.close()
    assert kept == ["one thread,", "one thread,the next", "", "the same size again", ""]


def test_watch_follows_a_job_from_before_its_start_to_its_end(start, tmp_path):
    command = [sys.executable, "-m", "torchshim", "ddp", tmp_path / "run", "--watch", "--check"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
        try:
            assert "Waiting for records" in watch.stdout.readline()
            start("starved_badly", "100")
            output, _ = watch.communicate(timeout=TIMEOUT)
        finally:
            watch.kill()
    assert ", running. " in output and ", finished\n" in output and "input_bound" in output
    assert watch.returncode == 1
