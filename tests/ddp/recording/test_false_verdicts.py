"""Real jobs that are easily taken for something else."""

import json
import os
import shutil
import textwrap

import pytest
from ddp.recording.jobs import (
    errors_in,
    kill,
    marked_line,
    records_so_far,
    run_to_the_end,
    running,
    wait_for_error,
)
from support import TIMEOUT, run_cli, wait_until

from torchshim import ddp

IMPORTS = "import os, queue, signal, sys, threading, time, torch, torch.distributed as dist\n"
MODEL = """
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
"""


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
    run, line = tmp_path / "run", marked_line(job, "hang")
    with running(3, run, job, hang_after=1) as ranks:
        while_stuck = wait_for_error(run, line)
        kill(ranks[0])
        after_the_abort = errors_in(run)
    for findings in (while_stuck, after_the_abort, errors_in(run)):
        assert [(f.kind, f.ranks, f.line) for f in findings] == [("stopped", [2], line)]


@pytest.mark.parametrize("before", ["init_process_group", "DistributedDataParallel"])
def test_a_hang_before_the_model_is_named(script, tmp_path, before):
    lines = textwrap.dedent(MODEL).splitlines(keepends=True)
    at = next(number for number, line in enumerate(lines) if before in line)
    job = script(*lines[:at], "time.sleep(1000 * int(os.environ['RANK']))  # hang\n", *lines[at:])
    run, line = tmp_path / "run", marked_line(job, "hang")
    with running(2, run, job, hang_after=1):
        wait_for_error(run, line)
        (finding,) = ddp.diagnose(ddp.read(run))
    assert (finding.kind, finding.ranks, finding.line) == ("stopped", [1], line)


WORK = """
    def compute():
        while not os.path.exists(sys.argv[1]):
            sorted(range(10_000))

    def go_through_files():
        for _ in range(10_000):
            if os.path.exists(sys.argv[1]):
                break
            time.sleep(0.05)

    def poll():
        while not os.path.exists(sys.argv[1]): time.sleep(0.05)  # poll

    def spin():
        while True: pass  # spin

    def compile_slowly():
        torch.compile(lambda x: x + 1, backend=lambda graph, _: poll() or graph)(torch.ones(1))
"""


@pytest.mark.parametrize(
    "work, words",
    [("compute", "at work"), ("go_through_files", "at work"), ("compile_slowly", "compiling")],
)
def test_long_work_is_no_hang(script, tmp_path, work, words):
    job, run = (
        script(WORK, MODEL, loop(f"rank == 1 and step == 15 and {work}()", 40)),
        tmp_path / "run",
    )

    def longest_standstill():
        lines = (run / "rank1.jsonl").read_text().splitlines()[:-1] if has_stepped(run, 15) else []
        return max((n["still_s"] for n in map(json.loads, lines) if n.get("done") == 16), default=0)

    with running(2, run, job, tmp_path / "done", hang_after=1) as ranks:
        wait_until(lambda: longest_standstill() > 3)
        summary = summary_of(run)
        assert summary.status == "running" and summary.verdict.startswith(f"Rank 1 is {words}")
        run_cli("ddp", run, "--check")
        (tmp_path / "done").touch()
        for process in ranks:
            process.wait(TIMEOUT)
    assert ", finished" in run_cli("ddp", run, "--check").stdout


@pytest.mark.parametrize("work", ["poll", "spin"])
def test_a_loop_that_only_waits_is_a_hang(script, tmp_path, work):
    job = script(WORK, MODEL, loop(f"rank == 1 and step == 5 and {work}()"))
    with running(2, tmp_path / "run", job, tmp_path / "never", hang_after=1):
        (finding,) = wait_for_error(tmp_path / "run", marked_line(job, work))
    assert (finding.kind, finding.ranks, finding.line) == ("stopped", [1], marked_line(job, work))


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
    found = [(f.kind, f.ranks, f.line) for f in errors_in(tmp_path / "run")]
    assert found == [(kind, [1], marked_line(job, "error")) for kind in ("stopped", "error")]


@pytest.mark.parametrize("stops, status", [(True, "stopped"), (False, "finished")])
def test_a_preemption_is_not_a_finish(script, tmp_path, stops, status):
    handler = """
        asked = []
        signal.signal(signal.SIGTERM, note := lambda *_: asked.append(True))
        assert signal.getsignal(signal.SIGTERM) is note
    """
    body = f"step == 5 and signal.raise_signal(signal.SIGTERM)\n        if asked and {stops}: break"
    job = script(MODEL, handler, loop(body, 30), "time.sleep(0.3)")
    assert run_to_the_end(2, tmp_path / "run", job) == [0, 0]
    summary = summary_of(tmp_path / "run")
    assert (summary.status, "by SIGTERM" in summary.verdict) == (status, stops)


def test_a_copy_or_another_hosts_clock_does_not_end_a_job(script, tmp_path):
    run = tmp_path / "run"
    with running(2, run, script(MODEL, loop("time.sleep(0.02)", 10_000))):
        # These are enough steps for a finding about the sleep, which must not hide the end.
        wait_until(lambda: has_stepped(run, 40))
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
    job = script(MODEL, limit, loop("pass", 100), "time.sleep(0.3)")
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
