"""Recording a model on a GPU: on a simulated device, and on a real one where there is one."""

import gc
import os
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from ddp.recording.fake_clock import FakeClock
from ddp.recording.jobs import run_ddp, single_rank_model, train
from support import line_of, needs_gpu

from torchshim import ddp

LIVING_EVENTS = weakref.WeakSet()
DEVICE_ERROR = (
    "CUDA error: device-side assert triggered\n"
    "CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace "
    "below might be incorrect."
)


class Device:
    """One stream, which runs its work in order while the host goes on."""

    def __init__(self, clock):
        self.now_ns, self.free_at, self.has_failed = clock.monotonic_ns, 0, False

    def check(self):
        if self.has_failed:
            raise RuntimeError(DEVICE_ERROR)

    def wait_event(self, seconds):
        self.launch(seconds)

    wait_stream = wait_event

    def launch(self, seconds):
        self.free_at = max(self.free_at, self.now_ns()) + round(seconds * 1e9)

    def synchronize(self):
        time.sleep(max(0, self.free_at - self.now_ns()) / 1e9)


class Event:
    """It has no `synchronize`, and as in CUDA it cannot be read before the device has passed it."""

    def __init__(self, enable_timing):
        assert enable_timing
        LIVING_EVENTS.add(self)

    def record(self, stream):
        self.stream, self.at = stream, max(stream.free_at, stream.now_ns())

    def query(self):
        self.stream.check()
        return self.stream.now_ns() >= self.at

    def elapsed_time(self, later):
        assert self.query() and later.query()
        return (later.at - self.at) / 1e6


class Net(torch.nn.Linear):
    def forward(self, x):
        self.gpu.launch(0.02)
        y = super().forward(x)
        y.register_hook(lambda _: self.gpu.launch(0.04))
        return y


class Graph:
    """A replay launches the work that was launched during the capture."""

    def capture_begin(self):
        self.launched, Net.gpu.launch = [], lambda seconds: self.launched.append(seconds)
        torch.cuda.is_current_stream_capturing = lambda: True

    def capture_end(self):
        del Net.gpu.launch
        torch.cuda.is_current_stream_capturing = lambda: False

    def replay(self):
        Net.gpu.launch(sum(self.launched))


def loader(seconds, device="cpu"):
    def collate(_):
        time.sleep(seconds)
        return torch.ones(2, device=device)

    return torch.utils.data.DataLoader(range(16), collate_fn=collate)


def on_a_simulated_gpu():
    gpu = Net.gpu = Device(FakeClock())
    model = single_rank_model(Net(2, 2))
    model.device, model.device_type = torch.device("cuda", 0), "cuda"
    torch.cuda.Event, torch.cuda.Stream, torch.cuda.CUDAGraph = Event, Device, Graph
    torch.cuda.current_stream = lambda device=None: gpu
    torch.cuda.is_current_stream_capturing = lambda: False
    return gpu, model


@pytest.mark.isolated
def test_a_line_is_charged_only_while_the_device_is_idle(tmp_path):
    gpu, model = on_a_simulated_gpu()

    def log():
        time.sleep(0.03)

    with ddp.Recorder(model, tmp_path):
        for _ in range(24):
            model(torch.ones(2)).sum().backward()
            gpu.synchronize()  # as in .item(), where the host spends two thirds of its time
            log()
    (finding,) = ddp.diagnose(ddp.read(tmp_path))
    assert (finding.kind, finding.line) == ("slow_line", line_of(log, "sleep"))
    assert finding.evidence["gain_ms"] == pytest.approx(30, rel=0.25)


@pytest.mark.isolated
def test_events_are_freed_when_recording_ends_and_never_in_a_fork(tmp_path):
    _, model = on_a_simulated_gpu()
    gc.disable()
    with ddp.Recorder(model, tmp_path):
        model(torch.ones(2)).sum().backward()
        count = len(LIVING_EVENTS)
        if (child := os.fork()) == 0:
            gc.collect()
            os._exit(len(LIVING_EVENTS) != count)
        assert count and os.waitpid(child, 0)[1] == 0
    assert not LIVING_EVENTS


@pytest.mark.isolated
def test_phases_are_the_devices_and_the_host_never_waits(tmp_path):
    gpu, model = on_a_simulated_gpu()
    for seconds in (0.01, 0.2):
        with ddp.Recorder(model, tmp_path / str(seconds)) as recorder:
            for x in loader(seconds):
                model(x).sum().backward()
            gpu.synchronize()
        assert "every 100 " in repr(recorder)

    # A loader that is faster than the device costs nothing, and a slower one what it sticks out.
    (hidden,) = ddp.summarize(ddp.read(tmp_path / "0.01"))
    assert hidden.step_ms["p50"] == 60 and hidden.shares["data"] == 0
    assert hidden.shares["backward"] == pytest.approx(2 * hidden.shares["forward"])
    (finding,) = ddp.diagnose(ddp.read(tmp_path / "0.2"))
    assert finding.kind == "input_bound" and finding.evidence["data_ms"] == 200 - 60
    # DDP has taken no sample beyond its own first ten, each of which would make the host wait.
    assert model._get_ddp_logging_data()["iteration"] <= 16


@pytest.mark.isolated
def test_only_a_wait_that_torchs_distributed_code_asks_for_is_a_wait_for_ranks(tmp_path):
    gpu, model = on_a_simulated_gpu()
    with ddp.Recorder(model, tmp_path):
        for _ in range(16):
            exec("gpu.wait_event(0.03)", {"__name__": "torch.distributed.fsdp", "gpu": gpu})
            gpu.wait_stream(0.01)
            model(torch.ones(2)).sum().backward()
        gpu.synchronize()
    (summary,) = ddp.summarize(ddp.read(tmp_path))
    assert (summary.shares["wait"], summary.shares["other"]) == pytest.approx((0.3, 0.1))


@pytest.mark.isolated
def test_the_recording_outlives_a_failed_kernel_and_says_that_the_error_comes_late(tmp_path):
    gpu, model = on_a_simulated_gpu()
    with pytest.raises(RuntimeError), ddp.Recorder(model, tmp_path):
        for step in range(16):
            gpu.has_failed = step == 12
            model(torch.ones(2)).sum().backward()
            gpu.check()
    (finding,) = ddp.diagnose(ddp.read(tmp_path))
    assert finding.kind == "error" and "CUDA_LAUNCH_BLOCKING" in finding.message
    assert "assert triggered, at" in finding.message
    gc.collect()
    assert LIVING_EVENTS  # torch would warn about each one that is freed


@pytest.mark.isolated
@pytest.mark.parametrize("captures_optimizer", [False, True])
def test_each_replay_of_a_captured_step_is_a_step(tmp_path, captures_optimizer):
    gpu, model = on_a_simulated_gpu()
    graph, optimizer = Graph(), torch.optim.SGD(model.parameters(), 0.1)
    with ddp.Recorder(model, tmp_path):
        for _ in range(11):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        graph.capture_begin()
        model(torch.ones(2)).sum().backward()
        if captures_optimizer:
            optimizer.step()
        graph.capture_end()
        for _ in range(3):
            for _ in loader(0.2):
                graph.replay()
                if not captures_optimizer:
                    optimizer.step()
        gpu.synchronize()
    (summary,) = ddp.summarize(records := ddp.read(tmp_path))
    assert summary.step_ms["p50"] == 200
    assert [finding.kind for finding in ddp.diagnose(records)] == ["input_bound"]
    assert "inside a CUDA graph" in run_ddp(tmp_path).stdout


@pytest.mark.isolated
def test_steps_are_still_counted_after_a_capture_that_could_not_begin(tmp_path):
    gpu, model = on_a_simulated_gpu()
    Graph.capture_begin = lambda graph: 1 / 0
    with ddp.Recorder(model, tmp_path):
        train(model, 5)
        with pytest.raises(ZeroDivisionError):
            Graph().capture_begin()
        train(model, 15)
        gpu.synchronize()
    assert "19 timed steps" in run_ddp(tmp_path).stdout


@needs_gpu
@pytest.mark.isolated
def test_a_slow_loader_on_a_real_gpu(tmp_path):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    model = single_rank_model(torch.nn.Linear(2, 2).cuda(), device_ids=[0])
    with ddp.Recorder(model, tmp_path):
        for x in loader(0.05, "cuda"):
            model(x).sum().backward()
    (summary,) = ddp.summarize(ddp.read(tmp_path))
    assert summary.shares["data"] * summary.step_ms["mean"] > 25
    dist.destroy_process_group()
