"""Whatever goes wrong in the recorder, the job goes on."""

import ctypes
import datetime
import functools
import gc
import os
import signal
import textwrap
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from ddp.recording.fake_clock import FakeClock
from ddp.recording.jobs import (
    LOOPBACK,
    job_python,
    single_rank_model,
    train,
    wait_for,
)
from support import run_cli

import torchshim
from torchshim import ddp
from torchshim.ddp.recording import process, sites, tap, timeline

SCRIPT = """
    import gc, os, shutil, sys, torch, torch.distributed as dist

    def train(wrap):
        model = wrap(torch.nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(5):
            model(torch.ones(2)).sum().backward()
            optimizer.step()

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    train(torch.nn.parallel.DistributedDataParallel)
    exec(sys.argv[1])
    for wrap in 2 * [torch.nn.parallel.DistributedDataParallel, lambda model: model]:
        train(wrap)
    print("trained")
"""


@pytest.mark.parametrize(
    "mishap",
    [
        "shutil.rmtree('run')",
        "shutil.rmtree('run'); open('run', 'w')",
        "os.rename('run/rank0.jsonl', 'moved'); os.mkdir('run/rank0.jsonl')",
        "os.rename('run/rank0.jsonl', 'moved'); os.symlink('/dev/full', 'run/rank0.jsonl')",
    ],
)
def test_a_folder_that_fails_gives_one_warning(tmp_path, mishap):
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    command = "record", "--out", "run", "--", job_python(), "train.py", mishap
    result = run_cli(*command, python=job_python(), cwd=tmp_path, env=LOOPBACK)
    assert result.stdout.endswith("trained\n") and result.stderr.count("training goes on") == 1


@pytest.mark.isolated
@pytest.mark.parametrize(
    "place", ["Timeline._charge", "Timeline.end_step", "Tap.write", "Sites.of", "MemoryGauge.kib"]
)
def test_a_bug_of_ours_gives_one_warning(tmp_path, place):
    owner, name = place.split(".")
    owner = next(getattr(m, owner) for m in (timeline, tap, sites, process) if hasattr(m, owner))
    model = single_rank_model()
    with warnings.catch_warnings(record=True) as caught, ddp.Recorder(model, tmp_path):
        setattr(owner, name, lambda *_: 1 / 0)
        train(model, 5)
    assert ["ZeroDivisionError" in str(warning.message) for warning in caught] == [True]
    assert model.module.bias.grad.tolist() == [5, 5]
    assert type(model.logger).__module__.startswith("torch.")


@pytest.mark.isolated
def test_an_exception_from_the_jobs_signal_handler_reaches_the_job(tmp_path):
    def time_out(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, time_out)
    model = single_rank_model()
    with ddp.Recorder(model, tmp_path), pytest.raises(TimeoutError):
        process.MemoryGauge.kib = lambda _: signal.raise_signal(signal.SIGALRM)
        train(model, 5)


@pytest.mark.isolated
def test_a_trace_leaves_the_timing_of_evaluation_alone(tmp_path):
    FakeClock()
    model, x = single_rank_model(), torch.ones(2)
    with ddp.Recorder(model, tmp_path):
        assert torchshim.trace(model.module, x)(x).shape == (2,)
        model.module.register_forward_pre_hook(lambda *_: time.sleep(0.01))
        for _ in range(6):
            train(model, 1)
            with torch.no_grad():
                model.module(x)
    (summary,) = ddp.summarize(ddp.read(tmp_path))
    assert summary.shares["evaluation"] * summary.step_ms["mean"] == pytest.approx(10)
    assert vars(torch.nn.Module)["_compiled_call_impl"] is None


@pytest.mark.isolated
def test_ctrl_c_during_a_collection_reaches_the_job(tmp_path):
    class Interrupts:
        """Its finalizer is built in, so the signal's handler first runs after the collection."""

        __del__ = functools.partial(ctypes.PyDLL(None).kill, os.getpid(), signal.SIGINT)

    # A suite that a shell runs in the background inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model = single_rank_model()
    with ddp.Recorder(model, tmp_path), pytest.raises(KeyboardInterrupt):
        garbage = Interrupts()
        garbage.cycle = garbage
        del garbage
        gc.collect()
        wait_for(lambda: False)  # until the handler raises


@pytest.mark.isolated
def test_a_python_subclass_of_work_reaches_its_base_class(tmp_path):
    class Work(dist.Work):
        def wait(self, timeout=datetime.timedelta(milliseconds=1)):
            return super().wait(timeout)

    with pytest.raises(RuntimeError) as plain:
        Work().wait()
    model = single_rank_model()
    with ddp.Recorder(model, tmp_path), pytest.raises(RuntimeError) as recorded:
        Work().wait()
    assert recorded.type is plain.type


def test_parameters_can_still_be_swapped(tmp_path):
    """Torch swaps sharded parameters when it converts or loads them."""
    swap = "model = torch.nn.Linear(2, 2); train(lambda _: model); model.double()"
    script = "import torch; torch.__future__.set_swap_module_params_on_conversion(True)"
    (tmp_path / "train.py").write_text(script + textwrap.dedent(SCRIPT))
    command = "record", "--out", "run", "--", job_python(), "train.py", f"gc.collect(); {swap}"
    result = run_cli(*command, python=job_python(), cwd=tmp_path, env=LOOPBACK)
    assert result.stdout.endswith("trained\n")
    assert "Linear#2" in {snapshot.model for snapshot in ddp.read(tmp_path / "run")}
