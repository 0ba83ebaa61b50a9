"""Real gloo jobs on loopback."""

import copy
import errno
import gc
import json
import os
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import FIXTURES, on_thread, run_cli, run_python, torchrun

from torchshim import DDPLoggingData, ddp

JOB = Path(__file__).with_name("faulty_job.py")


def record(ranks, folder, *faults, **options):
    torchrun(ranks, "-m", "torchshim", "record", "--out", folder, JOB, *faults, **options)


def single_rank_model():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))


def train(model, steps):
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()


def test_injected_faults_are_found(tmp_path):
    record(3, tmp_path, "none", "input", "forward", "backward")
    found = [(f.model, f.kind, f.ranks, f.phase) for f in ddp.diagnose(ddp.read(tmp_path))]
    assert found == [
        (f"Net#{n}", "straggler", [2], p) for n, p in enumerate(["input", "forward", "backward"], 2)
    ]


def test_a_kill_and_a_restart_keep_both_runs_apart(tmp_path):
    record(2, tmp_path, "kill", status=1)
    with (tmp_path / "rank0.jsonl").open("a") as file:
        file.write('{"version":1,"run":"cut off by the ki')
    killed = ddp.read(tmp_path)
    assert len({snapshot.run for snapshot in killed}) == 1 and max(s.iteration for s in killed) == 5
    record(1, tmp_path, "unused", status=1)
    records = ddp.read(tmp_path)
    assert [snapshot for snapshot in records if snapshot.run == killed[0].run] == killed
    error, unused = (finding for finding in ddp.diagnose(records) if finding.run != killed[0].run)
    assert (error.kind, unused.evidence["names"]) == ("error", ["spare.bias", "spare.weight"])
    assert len(json.loads(run_cli("ddp", tmp_path, "--json", "--latest").stdout)["jobs"]) == 1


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


@pytest.mark.isolated
def test_a_compiled_model_keeps_its_name_and_a_destroyed_group_is_refused(tmp_path):
    inner = torch.compile(single_rank_model().module, backend="eager")
    model = torch.nn.parallel.DistributedDataParallel(inner)
    with pytest.raises(KeyboardInterrupt), ddp.Recorder(model, tmp_path):
        raise KeyboardInterrupt
    last = ddp.read(tmp_path)[-1]
    assert (last.model, last.exception) == ("Linear", "KeyboardInterrupt")
    (tmp_path / "metrics.jsonl").write_text("{'loss': 0.5}\n")
    assert ddp.read(tmp_path)[-1] == last
    dist.destroy_process_group()
    with pytest.raises(ValueError, match="process group"), ddp.Recorder(model, tmp_path):
        pass


@pytest.mark.isolated
def test_the_recorder_samples_and_puts_everything_back(tmp_path):
    model = single_rank_model()
    logger = model.logger
    with ddp.Recorder(model, tmp_path, every=4):
        train(model, 14)
        assert [snapshot.iteration for snapshot in ddp.read(tmp_path)] == [0, 4, 8, 12]
        assert copy.deepcopy(model).module.weight.shape == (2, 2)
        with pytest.raises(ValueError, match="already"), ddp.Recorder(model, tmp_path):
            pass
        train(model, 2)
    train(model, 30)
    assert model.logger is logger and DDPLoggingData.from_torch(model).ints_map["iteration"] == 16
    assert DDPLoggingData.from_torch(model) == DDPLoggingData.from_dict(
        model._get_ddp_logging_data()
    )
    with pytest.raises(KeyError), ddp.Recorder(model, tmp_path):
        raise KeyError("lost")
    records = ddp.read(tmp_path)
    assert records[4].iteration == 16 and records[0].parameter_names == ["weight", "bias"]
    assert (
        records[-1].exception == "KeyError: 'lost'"
        and len({(s.run, s.model) for s in records}) == 1
    )


@pytest.mark.isolated
def test_a_full_disk_warns_once_and_training_goes_on(tmp_path):
    model = single_rank_model()
    (tmp_path / "rank0.jsonl").symlink_to("/dev/full")
    with warnings.catch_warnings(record=True) as caught, ddp.Recorder(model, tmp_path):
        train(model, 5)
    (warning,) = caught
    assert os.strerror(errno.ENOSPC) in str(warning.message)
    assert DDPLoggingData.from_torch(model).ints_map["iteration"] == 5


@pytest.mark.isolated
def test_usage_records():
    with ddp.usage_records() as outer:
        model = single_rank_model()
        with ddp.usage_records() as inner:
            train(model, 12)
            assert [record.ints_map["iteration"] for record in outer] == [0, 10]
        for _ in range(1100):
            with pytest.raises(ValueError):
                model._log_and_throw(ValueError, "on purpose")
    assert [record.ints_map["iteration"] for record in inner] == [10]
    assert (len(outer), outer.dropped) == (1024, 78) and "on purpose" in outer[-1].strs_map["error"]


@pytest.mark.isolated
def test_usage_records_from_another_thread_a_reducer_error_and_destruction():
    with ddp.usage_records() as records:
        model = on_thread(single_rank_model)
        model(torch.ones(2))
        model.module.weight.sum().backward()
        with pytest.raises(RuntimeError, match="finished reduction"):
            train(model, 2)
        del model
        gc.collect()
    built, failed, destroyed = map(ddp.Snapshot, records)
    assert (built.has_error, failed.has_error, destroyed.has_error) == (None, True, True)
    assert failed.can_set_static_graph is None and destroyed.can_set_static_graph is not None


def test_exit_while_collecting_usage_records():
    code = """
        import torch, torch.distributed as dist, torchshim
        collecting = torchshim.ddp.usage_records()
        records = collecting.__enter__()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        print(len(records))
    """
    assert run_python(code, env={"GLOO_SOCKET_IFNAME": "lo"}).stdout.splitlines()[-1] == "1"
