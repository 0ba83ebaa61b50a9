"""Real jobs that are easily taken for something else."""

import json
import os
import shutil
import textwrap
import time
from pathlib import Path

import pytest
import torch
from ddp.recording.fake_clock import FakeClock
from ddp.recording.jobs import (
    HANG_AFTER,
    blamed_in,
    errors_in,
    kill,
    lines_of,
    marked_line,
    records_so_far,
    run_to_the_end,
    running,
    single_rank_model,
    statuses_of,
    train,
    wait_for,
)

from torchshim import ddp

IMPORTS = "import os, queue, signal, sys, threading, time, torch, torch.distributed as dist\n"
MODEL = """
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
"""
# torch aborts if gloo's threads are still freeing tensors in Python's shutdown.
EXIT = "os._exit(0)"


@pytest.fixture
def script(tmp_path):
    def written(*parts):
        (path := tmp_path / "train.py").write_text(IMPORTS + "".join(map(textwrap.dedent, parts)))
        return path

    return written


def loop(body, steps=12):
    return f"""
    for step in range({steps}):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        {body}
    """


def summary_of(folder):
    return next(reversed(ddp.summarize(records_so_far(folder))), None)


def has_stepped(folder, steps):
    return max((snapshot.iteration for snapshot in records_so_far(folder)), default=0) >= steps


def test_ranks_that_wait_as_under_nccl_are_not_blamed(script, tmp_path):
    """Collectives are only queued, the host blocks later, and a watchdog aborts a waiting rank."""
    job = script(
        MODEL,
        """
        side, stream = dist.new_group(), queue.Queue()

        def device():
            while stream.get():
                dist.all_reduce(torch.ones(1), group=side)
                stream.task_done()

        threading.Thread(target=device, daemon=True).start()
        for step in range(12):
            model(torch.ones(2)).sum().backward()
            if rank == 2 and step == 6:
                time.sleep(1000)  # hang
            stream.put(True)
            stream.join()
        """,
    )
    run, expected = tmp_path / "run", [("stopped", [2], marked_line(job, "hang"))]

    def has_waited(rank):
        notes = lines_of(run / f"rank{rank}.jsonl")
        return any("threads" in note and note.get("done") == 7 for note in notes)

    with running(3, run, job, hang_after=HANG_AFTER) as ranks:
        wait_for(lambda: has_waited(0) and has_waited(1))
        wait_for(lambda: blamed_in(run), expected)
        kill(ranks[0])
        assert blamed_in(run) == expected
    assert blamed_in(run) == expected


@pytest.mark.parametrize("before", ["init_process_group", "DistributedDataParallel"])
def test_a_hang_before_the_model_is_named(script, tmp_path, before):
    lines = textwrap.dedent(MODEL).splitlines(keepends=True)
    at = next(number for number, line in enumerate(lines) if before in line)
    job = script(*lines[:at], "time.sleep(1000 * int(os.environ['RANK']))  # hang\n", *lines[at:])
    run = tmp_path / "run"

    def found():
        return [(f.kind, f.ranks, f.line) for f in ddp.diagnose(records_so_far(run))]

    with running(2, run, job, hang_after=HANG_AFTER):
        wait_for(found, [("stopped", [1], marked_line(job, "hang"))])


# Each works for two seconds of a fake clock. `hold` stops that clock for the test to look.
LONG_WORK = f"""
    sys.path.insert(0, {str(Path(__file__).parent)!r})
    from fake_clock import FakeClock
    from faulty_job import real_sleep

    clock = FakeClock() if rank == 1 else None

    def hold():
        open(sys.argv[1] + ".held", "w").close()
        while not os.path.exists(sys.argv[1] + ".released"):
            real_sleep(0.01)

    def compute():
        end = clock.monotonic() + 2
        while clock.monotonic() < end:
            due = time.thread_time() + 0.01
            while time.thread_time() < due:
                pass
            time.sleep(0.05)  # so it has used a fifth of a core

    def go_through_files():
        for _ in range(40):
            time.sleep(0.05)

    def poll():
        end = clock.monotonic() + 2
        while clock.monotonic() < end:
            time.sleep(0.05)

    def compile_slowly():
        torch.compile(lambda x: x + 1, backend=lambda graph, _: poll() or graph)(torch.ones(1))
"""


@pytest.mark.parametrize(
    "work, words",
    [("compute", "at work"), ("go_through_files", "at work"), ("compile_slowly", "compiling")],
)
def test_long_work_is_no_hang(script, tmp_path, work, words):
    """Rank 0 stays on the real clock, where it waits for rank 1 for longer than `hang_after`."""
    body = f"rank == 1 and step == 5 and ({work}(), hold())"
    job, run = script(MODEL, LONG_WORK, loop(body, 7), EXIT), tmp_path / "run"

    def has_waited():
        notes = lines_of(run / "rank0.jsonl")
        return any(note.get("done") == 6 and note.get("still_s", 0) >= 1 for note in notes)

    with running(2, run, job, tmp_path / "work", hang_after=0.5) as ranks:
        wait_for(lambda: (tmp_path / "work.held").exists() and has_waited())
        summary = summary_of(run)
        assert summary.status == "running" and summary.verdict.startswith(f"Rank 1 is {words}")
        assert errors_in(run) == []
        (tmp_path / "work.released").touch()
        assert statuses_of(ranks) == [0, 0]
    assert summary_of(run).status == "finished" and errors_in(run) == []


@pytest.mark.isolated
def test_one_long_stall_is_a_warning_only_if_no_work_was_seen(tmp_path):
    clock = FakeClock()

    def go_through_files():
        for _ in range(80):
            time.sleep(0.05)

    def poll():
        end = clock.monotonic() + 4
        while clock.monotonic() < end:
            time.sleep(0.05)

    def compile_slowly():
        torch.compile(lambda x: x + 1, backend=lambda graph, _: poll() or graph)(torch.ones(1))

    for work, severity in [(go_through_files, "info"), (compile_slowly, "info"), (poll, "warning")]:
        model = single_rank_model()
        model.module.register_forward_pre_hook(lambda *_: time.sleep(0.02))
        with ddp.Recorder(model, tmp_path / work.__name__):
            train(model, 15)
            work()
            train(model, 25)
        findings = ddp.diagnose(ddp.read(tmp_path / work.__name__))
        assert [(f.kind, f.severity) for f in findings] == [("stall", severity)], work


WAITING = """
    def poll():
        while not os.path.exists("/nowhere"): time.sleep(0.05)  # poll

    def spin():
        while True: pass  # spin
"""


@pytest.mark.parametrize("work", ["poll", "spin"])
def test_a_loop_that_only_waits_is_a_hang(script, tmp_path, work):
    job = script(WAITING, MODEL, loop(f"rank == 1 and step == 5 and {work}()"))
    with running(2, tmp_path / "run", job, hang_after=HANG_AFTER):
        wait_for(lambda: blamed_in(tmp_path / "run"), [("stopped", [1], marked_line(job, work))])


@pytest.mark.parametrize(
    "error",
    [
        "RuntimeError('Connection reset by peer while reading shard 7')",
        "dist.DistBackendError('NCCL error: unhandled cuda error. Cuda failure: out of memory')",
    ],
)
def test_a_ranks_own_error_is_no_lost_peer(script, tmp_path, error):
    job = script(MODEL, loop(f"if rank == 1 and step == 5: raise {error}  # error"))
    run_to_the_end(3, tmp_path / "run", job)
    line = marked_line(job, "error")
    assert blamed_in(tmp_path / "run") == [("stopped", [1], line), ("error", [1], line)]


@pytest.mark.parametrize("stops, status", [(True, "stopped"), (False, "finished")])
def test_a_preemption_is_not_a_finish(script, tmp_path, stops, status):
    handler = """
        asked = []
        signal.signal(signal.SIGTERM, note := lambda *_: asked.append(True))
        assert signal.getsignal(signal.SIGTERM) is note
    """
    body = f"step == 5 and signal.raise_signal(signal.SIGTERM)\n        if asked and {stops}: break"
    job = script(MODEL, handler, loop(body, 30), EXIT)
    assert run_to_the_end(2, tmp_path / "run", job) == [0, 0]
    summary = summary_of(tmp_path / "run")
    assert (summary.status, "by SIGTERM" in summary.verdict) == (status, stops)


def test_a_copy_or_another_hosts_clock_does_not_end_a_job(script, tmp_path):
    run = tmp_path / "run"
    with running(2, run, script(MODEL, loop("time.sleep(0.02)", 10_000))):
        # These are enough steps for a finding about the sleep, which must not hide the end.
        wait_for(lambda: has_stepped(run, 40))
        copy = shutil.copytree(run, tmp_path / "copy")
    assert summary_of(run).verdict.startswith("The job was ended from outside, and up to then ")
    assert summary_of(copy).status == "unknown" and "from outside" not in summary_of(copy).verdict

    for path in run.glob("*.jsonl"):
        lines = list(map(json.loads, path.read_text().splitlines()))
        for header in (line for line in lines if "version" in line):
            header["started_ns"] -= 70 * 10**9
            header["process"] = "another host/1/1"
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert summary_of(run).status == "running"
    for path in run.glob("*.jsonl"):
        os.utime(path, (0, 0))
    assert summary_of(run).status == "stopped"


def test_a_full_disk_does_not_end_a_job(script, tmp_path):
    limit = """
        import resource
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        if rank == 1:
            sys.stderr = open(os.devnull, "w")
            resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
    """
    job = script(MODEL, limit, loop("pass", 100), EXIT)
    assert run_to_the_end(2, tmp_path / "run", job) == [0, 0]
    summary = summary_of(tmp_path / "run")
    assert summary.status == "unknown" and "from outside" not in summary.verdict
    assert errors_in(tmp_path / "run") == []


def test_calls_that_only_seem_to_differ_are_no_mismatch(script, tmp_path):
    sound = """
        model = torch.nn.parallel.DistributedDataParallel(model.module, find_unused_parameters=True)
        with model.join():
            for _ in range(3 + 2 * rank):
                model(torch.ones(2)).sum().backward()
        messages = [(torch.ones(100), 1), (torch.ones(1), 2)][:: 1 - 2 * rank]
        works = [(dist.irecv if rank else dist.isend)(x, 1 - rank, tag=tag) for x, tag in messages]
        [work.wait() for work in works]
    """
    job = script(MODEL, sound, loop("rank and step == 1 and os.kill(os.getpid(), signal.SIGKILL)"))
    run_to_the_end(2, tmp_path / "run", job)
    (finding,) = errors_in(tmp_path / "run")
    assert (finding.kind, finding.ranks) == ("stopped", [1]) and "died" in finding.message
