"""Real jobs of three ranks, of which the last hangs, dies or leaves."""

import contextlib
import signal
import subprocess

import pytest
from ddp.recording import faulty_job
from ddp.recording.jobs import (
    HANG_AFTER,
    JOB,
    errors_in,
    job_python,
    kill,
    lines_of,
    record,
    records_so_far,
    running,
    statuses_of,
    wait_for,
)
from support import TIMEOUT, line_of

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
os._exit(0)
"""
HANG = f"{JOB}:{line_of(faulty_job.pause, 'where it hangs')}"
STUCK = {
    "hang_norm_accum": HANG,
    "freeze": f"{JOB}:{line_of(faulty_job.go_wrong, 'GIL')}",
    "uneven": "left the loop",
    "skip_backward_once": "In step 3 it ran more forward passes",
    "last_save": HANG,
}


def forked(folder, fault, **options):
    return running(0, folder / "run", "-c", FORKER, JOB, folder / "store", fault, **options)


@pytest.fixture(scope="module")
def stuck_jobs(tmp_path_factory):
    """Each fault's folder and process. They start together, so that their hangs overlap."""
    started = {}
    with contextlib.ExitStack() as stack:
        for fault in [*STUCK, "skip_barrier"]:
            folder = tmp_path_factory.mktemp(fault)
            (process,) = stack.enter_context(forked(folder, fault, hang_after=HANG_AFTER))
            started[fault] = folder / "run", process
        yield started


def state(folder, words=""):
    """The job's status and its errors. Also whether the first one has the words, and its step."""
    if not (records := records_so_far(folder)):
        return None
    errors = [finding for finding in ddp.diagnose(records) if finding.severity == "error"]
    first = [(words in f.message, f.evidence.get("last_step")) for f in errors[:1]]
    return ddp.summarize(records)[0].status, [(f.kind, f.ranks) for f in errors], *first


def blames_the_last_rank(kinds=("stopped",)):
    return "stopped", [(kind, [2]) for kind in kinds], (True, faulty_job.FATAL_STEP - 1)


@pytest.mark.parametrize("fault", STUCK)
def test_a_job_is_read_while_it_is_stuck_and_after_it_is_killed(stuck_jobs, fault):
    folder, process = stuck_jobs[fault]
    wait_for(lambda: state(folder, STUCK[fault]), blames_the_last_rank())
    kill(process)
    assert state(folder, STUCK[fault]) == blames_the_last_rank()
    if fault.startswith("hang"):
        notes = [note for note in lines_of(folder / "rank2.jsonl") if "threads" in note]
        (threads,) = (n["threads"] for n in notes if "go_wrong" in str(n["where"]))
        assert {name.split(" (")[0] for name in threads} == {"MainThread", "torchshim watchdog"}


def test_the_one_rank_that_skips_a_collective_is_blamed(stuck_jobs):
    folder, _ = stuck_jobs["skip_barrier"]

    def found():
        return [(f.ranks, "skipped collective" in f.message) for f in errors_in(folder)]

    wait_for(found, [([2], True)])


@pytest.mark.parametrize(
    "fault, words, kinds",
    [
        ("kill", "died", ["stopped"]),
        ("raise", "ConnectionResetError", ["stopped", "error"]),
        ("uneven_exit", "left the loop", ["stopped"]),
    ],
)
def test_the_survivors_are_not_blamed(tmp_path, fault, words, kinds):
    with forked(tmp_path, fault) as processes:
        statuses_of(processes)
    assert state(tmp_path / "run", words) == blames_the_last_rank(kinds)


def test_a_hang_that_a_timeout_ends_before_the_watchdog_is_due(tmp_path):
    record(3, tmp_path, "hang_until_timeout", status=1)
    assert state(tmp_path, HANG) == blames_the_last_rank()


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_job_that_is_ended_whole_has_no_culprit(tmp_path, ending):
    run = tmp_path / "run"
    with forked(tmp_path, "starved", env={"STEPS": "1000"}) as processes:
        wait_for(lambda: any(snapshot.iteration > 5 for snapshot in records_so_far(run)))
        assert state(run) == ("running", [])
        kill(*processes, ending=ending)
    assert state(run) == ("stopped", [])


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


WATCH = """
import signal, sys, torchshim.cli
signal.alarm(int(sys.argv[2]))  # ends the output, if the test would wait for it forever
torchshim.cli.ddp._WATCH_SECONDS = 0.05
sys.exit(torchshim.cli.main(["ddp", sys.argv[1], "--watch", "--check"]))
"""
STARVED_UNTIL_RELEASED = """
import os, sys, torch.distributed as dist
sys.path.insert(0, os.path.dirname(sys.argv[1]))
import fake_clock, faulty_job

dist.init_process_group("gloo")
fake_clock.FakeClock()
faulty_job.train("starved")
if dist.get_rank() == 0:
    while not os.path.exists(sys.argv[2]):
        faulty_job.real_sleep(0.01)
dist.barrier()
os._exit(0)
"""


def test_watch_follows_a_job_from_before_its_start_to_its_end(tmp_path):
    run, gate = tmp_path / "run", tmp_path / "gate"
    command = [job_python(), "-c", WATCH, run, str(TIMEOUT)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
        try:
            assert "Waiting for records" in watch.stdout.readline()
            with running(2, run, "-c", STARVED_UNTIL_RELEASED, JOB, gate):
                assert any(", running. " in line for line in watch.stdout)
                gate.touch()
                output = watch.stdout.read()
                assert watch.wait(TIMEOUT) == 1
        finally:
            watch.kill()
    assert ", finished\n" in output and "input_bound" in output
