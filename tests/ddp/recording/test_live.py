"""Real gloo jobs on loopback."""

import copy
import errno
import gc
import json
import os
import pickle
import re
import signal
import sys
import threading
import time
import warnings
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ddp.recording.fake_clock import FakeClock
from ddp.recording.jobs import LOOPBACK, job_python, record, run_ddp, single_rank_model, train
from support import on_thread, run_python

import torchshim
from torchshim import DDPLoggingData, ddp


def test_a_kill_and_a_restart_keep_both_runs_apart(tmp_path):
    record(2, tmp_path, "kill", status=1)
    with (tmp_path / "rank0.jsonl").open("a") as file:
        file.write('{"version":1,"run":"cut off by the ki')
    killed = ddp.read(tmp_path)
    assert len({snapshot.run for snapshot in killed}) == 1 and max(s.iteration for s in killed) == 6
    record(1, tmp_path, "unused", status=1)
    records = ddp.read(tmp_path)
    assert [snapshot for snapshot in records if snapshot.run == killed[0].run] == killed
    error, unused = (finding for finding in ddp.diagnose(records) if finding.run != killed[0].run)
    assert (error.kind, unused.evidence["names"]) == ("error", ["spare.bias", "spare.weight"])
    assert len(json.loads(run_ddp(tmp_path, "--json", "--latest").stdout)["jobs"]) == 1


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
@pytest.mark.parametrize("slow", ["transform", "collate_fn"])
@pytest.mark.parametrize("maker", ["DataLoader", "make_data_loader"])
def test_time_in_our_loaders_is_data(tmp_path, maker, slow):
    FakeClock()
    model = single_rank_model()
    loader = getattr(torchshim, maker)(torch.ones(12), 1, **{slow: lambda _: time.sleep(0.05)})
    with ddp.Recorder(model, tmp_path):
        for _ in loader:
            train(model, 1)
    (summary,) = ddp.summarize(ddp.read(tmp_path))
    assert (summary.shares["data"], summary.step_ms["mean"]) == (1, 50)


def process_state():
    classes = (
        torch.nn.Module,
        torch.nn.Linear,
        torch.nn.parallel.DistributedDataParallel,
        torch.utils.data.DataLoader,
        torch.utils.data.dataloader._BaseDataLoaderIter,
        dist.Work,
        dist.ProcessGroup,
    )
    handlers = re.search(r"SigCgt.*", Path("/proc/self/status").read_text())[0]
    return (
        [dict(vars(owner)) for owner in (*classes, dist, torch.autograd, sys.modules["_signal"])],
        len(sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks),
        threading.enumerate(),
        list(gc.callbacks),
        torch.ops._c10d_functional.all_reduce._op,
        sorted(os.listdir("/proc/self/fd")),
        handlers,
    )


@pytest.mark.isolated
def test_the_process_is_left_as_it_was_found(tmp_path):
    model = single_rank_model()
    train(model, 1)
    before = process_state()
    with ddp.Recorder(model, tmp_path):
        assert process_state() != before
        assert b"torchshim" not in pickle.dumps(model)
    assert process_state() == before
    assert [path.name for path in tmp_path.iterdir()] == ["rank0.jsonl"]

    received = []
    with ddp.Recorder(model, tmp_path):
        signal.signal(signal.SIGTERM, lambda *_: received.append(True))
    signal.raise_signal(signal.SIGTERM)
    assert received


@pytest.mark.isolated
def test_a_recorder_keeps_no_model_alive_and_loses_none_of_its_steps(tmp_path):
    model = single_rank_model()
    weight = weakref.ref(model.module.weight)
    with ddp.Recorder(model, tmp_path):
        train(model, 5)
        del model
        gc.collect()
        assert weight() is None
    assert ddp.read(tmp_path)[-1].iteration == 5


@pytest.mark.isolated
def test_snapshots_hold_exactly_what_ddp_logged(tmp_path):
    model, logged = single_rank_model(find_unused_parameters=True), []
    with ddp.Recorder(model, tmp_path):
        for _ in range(30):
            train(model, 1)
            logged.append(model._get_ddp_logging_data())
    assert [snapshot.to_dict() for snapshot in ddp.read(tmp_path)][:30] == logged


@pytest.mark.isolated
def test_a_step_takes_at_most_400_bytes(tmp_path):
    FakeClock()  # or a loaded machine would have more stack samples in each step
    model = single_rank_model(torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(20))))
    model.module.register_forward_pre_hook(lambda *_: time.sleep(0.01))
    model.module[0].bias.register_hook(lambda _: time.sleep(0.01))
    with ddp.Recorder(model, tmp_path):
        for _ in range(200):
            train(model, 1)
            time.sleep(0.01)
    assert (tmp_path / "rank0.jsonl").stat().st_size <= 400 * 200


@pytest.mark.isolated
def test_recording_may_begin_late_and_be_resumed(tmp_path):
    model = single_rank_model()
    for _ in range(2):
        train(model, 23)
        with ddp.Recorder(model, tmp_path, every=5):
            train(model, 10)
    samples = [snapshot.iteration for snapshot in ddp.read(tmp_path)]
    assert samples == [10, 25, 30, 30, 60, 65]
    trace = tmp_path / "trace.json"
    run_ddp(tmp_path, "--trace", trace)
    events = json.loads(trace.read_text())["traceEvents"]
    assert {e["args"].get("step") for e in events} == {None, *range(25, 34), *range(58, 67)}


@pytest.mark.isolated
def test_recording_may_begin_within_the_steps_that_ddp_always_samples(tmp_path):
    model = single_rank_model()
    train(model, 5)
    with ddp.Recorder(model, tmp_path, every=5):
        train(model, 10)
    assert [snapshot.iteration for snapshot in ddp.read(tmp_path)] == [4, 5, 10, 15]


@pytest.mark.isolated
def test_a_wrong_hang_after_is_refused(tmp_path):
    model = single_rank_model()
    for value in (0, -1, float("nan"), "5", True):
        with pytest.raises((TypeError, ValueError), match="hang_after must be"):
            ddp.Recorder(model, tmp_path, hang_after=value)


@pytest.mark.isolated
def test_a_full_disk_warns_once_and_training_goes_on(tmp_path):
    model = single_rank_model()
    (tmp_path / "rank0.jsonl").symlink_to("/dev/full")
    with warnings.catch_warnings(record=True) as caught, ddp.Recorder(model, tmp_path):
        train(model, 5)
    (warning,) = caught
    assert os.strerror(errno.ENOSPC) in str(warning.message)
    assert [path.name for path in tmp_path.iterdir()] == ["rank0.jsonl"]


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
    assert run_python(code, python=job_python(), env=LOOPBACK).stdout.splitlines()[-1] == "1"
