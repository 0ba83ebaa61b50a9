"""`torchshim record`, with the real launchers. Verdicts are tested on stored recordings."""

import functools
import os
import shutil
import signal
import socket
import sys
import textwrap
from pathlib import Path

import pytest
from ddp.recording.jobs import JOB, LOOPBACK, errors_in, job_python, report_on, run_ddp
from support import FIXTURES, run_cli

from torchshim import ddp

SPAWNER = """
    import os, sys, torch.multiprocessing as mp
    from faulty_job import main

    def worker(rank, fault, ranks):
        os.environ.update(RANK=str(rank), WORLD_SIZE=ranks)
        main(fault)

    if __name__ == "__main__":
        fault, ranks, method = sys.argv[1:]
        mp.start_processes(worker, (fault, ranks), int(ranks), start_method=method)
"""


@pytest.fixture
def record(tmp_path):
    """Runs `record` in a folder that has the faulty job, with this Python's programs on PATH."""
    shutil.copy(JOB, tmp_path)
    # A port that is bound but not listened on stays free for the job, and for nobody else.
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    port = reserved.getsockname()[1]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    usual = {**LOOPBACK, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "PATH": path}
    usual |= {"PYTHON_EXEC": job_python(), "STEPS": 8}

    def run(*command, script="", env=(), python=None, **options):
        (tmp_path / "train.py").write_text(textwrap.dedent(script))
        command = (str(word).replace("PORT", str(port)) for word in command)
        options |= {"cwd": tmp_path, "env": usual | dict(env), "python": python or job_python()}
        return run_cli("record", "--out", "run", *command, **options)

    with reserved:
        yield run


def assert_measured(folder, ranks, micro_steps, part):
    """Every rank was recorded to its end, and the last one's sleeps were charged to that part."""
    (job,) = report_on(folder / "run").values()
    assert (job["status"], job["micro_steps"]) == ("finished", micro_steps)
    assert [row["rank"] for row in job["ranks"]] == list(range(ranks))
    assert job["ranks"][-1][f"{part}_ms"] >= 30 * micro_steps  # of 40, as Accelerate reads ahead


def test_torchrun(record, tmp_path):
    launcher = "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    assert "torchshim" not in record("--", *launcher, "faulty_job.py", "data").stderr
    assert_measured(tmp_path, 2, 1, "data")


def test_accelerate(record, tmp_path):
    launcher = job_python(), "-m", "accelerate.commands.launch"
    # Without MPI, accelerate starts several CPU processes only through its launcher for GPUs.
    options = "--multi_gpu", "--num_processes=2", "--main_process_port=PORT"
    record("--", *launcher, *options, JOB.with_name("accelerate_job.py"))
    assert_measured(tmp_path, 2, 2, "input")


def test_lightning_as_its_own_launcher(record, tmp_path):
    record(JOB.with_name("lightning_job.py"))
    assert_measured(tmp_path, 2, 2, "forward")


def test_a_module_that_spawns(record, tmp_path):
    """The rank is a new Python, in which recording begins with `import torch`."""
    record("-m", "train", "optimizer", 1, "spawn", script=SPAWNER)
    assert_measured(tmp_path, 1, 1, "optimizer")


def test_the_exception_of_a_forked_rank(record, tmp_path):
    record("train.py", "raise", 2, "fork", script=SPAWNER, status=1)
    (summary,) = ddp.summarize(ddp.read(tmp_path / "run"))
    found = [(finding.kind, finding.ranks) for finding in errors_in(tmp_path / "run")]
    assert (summary.status, found) == ("stopped", [("stopped", [1]), ("error", [1])])


def test_a_script_may_have_a_recorder_of_its_own(record, tmp_path):
    script = """
        from sys import exit
        import torch, torch.distributed as dist, torchshim

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        with torchshim.ddp.Recorder(model, "own", every=3):
            for _ in range(7):
                model(torch.ones(2)).sum().backward()
        exit(3)
    """
    record("--", job_python(), "train.py", script=script, status=3)
    assert [snapshot.iteration for snapshot in ddp.read(tmp_path / "own")] == [0, 3, 6]
    *samples, last = ddp.read(tmp_path / "run")
    assert [s.iteration for s in samples] == list(range(8)) and last.exception == "SystemExit: 3"


@pytest.mark.parametrize(
    "ending, status, words",
    [
        ("with contextlib.suppress(SystemExit): sys.exit(3)", 0, ", finished"),
        ("exit(4)", 4, "failed near step 0: SystemExit: 4"),
        ("raise SystemExit(5)", 5, "Whether the job succeeded"),
        ("[torch.optim.SGD(model.parameters()).step() for _ in 'abc']", 0, "no all-reduce ever"),
    ],
)
def test_how_a_launched_process_ends(record, tmp_path, ending, status, words):
    script = f"""
        import contextlib, sys, torch, torch.distributed as dist

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        {ending}
    """
    record("--", job_python(), "train.py", script=script, status=status)
    report = run_ddp(tmp_path / "run").stdout
    assert words in report and ("SystemExit" in report) == bool(status)


def test_a_subgroups_ranks_are_given_as_global_ranks_too(record, tmp_path):
    script = """
        import torch, torch.distributed as dist, torch.multiprocessing as mp

        def worker(rank):
            dist.init_process_group("gloo", rank=rank, world_size=3)
            group = dist.new_group([1, 2])
            if rank:
                net = torch.nn.Linear(2, 2)
                model = torch.nn.parallel.DistributedDataParallel(net, process_group=group)
                for step in range(5):
                    assert (rank, step) != (2, 3)
                    model(torch.ones(2)).sum().backward()
            dist.barrier()

        mp.start_processes(worker, (), 3, start_method="fork")
    """
    record("train.py", script=script, status=1)
    (finding,) = (f for f in errors_in(tmp_path / "run") if f.kind == "error")
    (summary,) = ddp.summarize(ddp.read(tmp_path / "run"))
    assert (finding.ranks, finding.evidence["global_ranks"]) == ([1], [2])
    assert "global rank 2" in finding.message and "global rank 2" in summary.verdict


def test_the_users_sitecustomize_runs_and_nothing_heavy_is_imported(record, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("OWN = True")
    code = "import sys, sitecustomize as s; print(s.OWN, {'torch', 'torchshim'} & {*sys.modules})"
    result = record(
        "--", "python", "-c", code, env={"PYTHONPATH": tmp_path / "site"}, python=sys.executable
    )
    assert result.stdout == "True set()\n" and "nothing was recorded" in result.stderr


def test_a_programs_status_and_signals_are_its_own(record):
    record = functools.partial(record, python=sys.executable)
    record("--", "sh", "-c", "exit 9", status=9)
    record("--", "sh", "-c", "kill -TERM $$", status=-signal.SIGTERM)
    record("--", "sh", "-c", "kill -PIPE $$", status=-signal.SIGPIPE)


def test_a_module_and_a_package_see_what_python_would_give_them(record, tmp_path):
    record = functools.partial(record, python=sys.executable)
    (tmp_path / "pack").mkdir()
    code = "import sys; print(__name__, __spec__.name, __package__, sys.argv)"
    (main := tmp_path / "pack" / "__main__.py").write_text(code)
    arguments = ["--out", "x", "--", "-m", "y"]
    expected = f"__main__ pack.__main__ pack {[str(main), *arguments]}\n"
    assert record("-m", "pack", *arguments).stdout == expected
    assert record("--", "train.py", "-h", script="print('ran')").stdout == "ran\n"


@pytest.mark.parametrize(
    "command",
    [[], ["-m"], ["-m", "absent.module"], ["--", "absent"], ["--hang-after", "0", "train.py"]],
)
def test_bad_commands_are_refused_in_one_line(record, tmp_path, command):
    assert record(*command, status=2, python=sys.executable).stderr.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_record_keeps_arguments_and_exit_status(tmp_path):
    (tmp_path / "helper.py").touch()
    (script := tmp_path / "s.py").write_text(
        "import sys, helper\nprint(__name__, sys.argv[1:])\nexec(sys.argv[-1])"
    )
    result = run_cli("record", "--out", tmp_path, script, "--out", "-h", "sys.exit(7)", status=7)
    assert result.stdout == "__main__ ['--out', '-h', 'sys.exit(7)']\n"
    failed = run_cli("record", "--out", tmp_path, script, "raise OSError('own')", status=1).stderr
    assert "OSError: own" in failed and "runpy" not in failed
    assert "absent.py" in run_cli("record", "--out", tmp_path, "absent.py", status=2).stderr


def test_record_leaves_the_script_as_main_and_refuses_other_files(tmp_path):
    (tmp_path / "s.py").write_text(
        "import atexit, os, pickle\nclass Net: pass\n"
        "atexit.register(lambda: print(len(pickle.dumps(Net())) > 0, os.path.isabs(__file__)))"
    )
    assert run_cli("record", "--out", "run", "s.py", cwd=tmp_path).stdout == "True True\n"
    for path in (FIXTURES / "format-1" / "module.pt", tmp_path):
        assert run_cli("record", "--out", tmp_path, path, status=2).stderr.count("\n") == 1
