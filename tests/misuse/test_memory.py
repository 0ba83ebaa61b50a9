"""Memory stays level, and input past a limit is refused before it takes any."""

import io
import resource

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import resident_mib

import torchshim as ts

pytestmark = [pytest.mark.isolated, pytest.mark.memory]

RELU = "graph(%x : Tensor):\n  %y : Tensor = aten::relu(%x)\n  return (%y)"


def assert_level(cycle, count):
    for _ in range(count // 10):
        cycle()
    handles, memory = ts.live_handles(), resident_mib()
    for _ in range(count):
        cycle()
    assert ts.live_handles() == handles and resident_mib() < memory + 4


def cycles():
    graph, array = ts.Graph.parse(RELU), np.ones(4)
    module, x = ts.trace(torch.nn.Sequential(torch.nn.Linear(4, 4)), torch.ones(4)), torch.ones(4)

    def state():
        made = ts.TracingState()
        made.set_value(x, made.graph.add_input())
        with made.activate():
            x.relu()

    def failure():
        with pytest.raises(TypeError):
            module("text")

    def load():
        module.save(file := io.BytesIO())
        ts.load(io.BytesIO(file.getvalue()))

    return {
        "DDPLoggingData": lambda: ts.DDPLoggingData({"a": "b"}, {"c": 1}).to_dict(),
        "TracingState": state,
        "ExecutionPlan": lambda: ts.ExecutionPlan(graph)(x),
        "ModulePolicy": lambda: (
            ts.ModulePolicy().create([ts.SlotCursor(module, 0)], module["0"]).type
        ),
        "loader": lambda: ts.make_data_loader(ts.TensorDataset(array), 2),
        "sampler": lambda: ts.DistributedRandomSampler(10).next(2),
        "Tensor": lambda: ts.Tensor(array).numpy(),
        "Graph": lambda: graph.copy().nodes[0].outputs,
        "failure": failure,
        "trace": lambda: ts.trace(torch.relu, x)(x),
        "load": load,
    }


@pytest.mark.parametrize(
    "name",
    [
        "DDPLoggingData",
        "TracingState",
        "ExecutionPlan",
        "ModulePolicy",
        "loader",
        "sampler",
        "Tensor",
        "Graph",
        "failure",
        "trace",
        "load",
    ],
)
def test_create_and_drop(name):
    assert_level(cycles()[name], 2000 if name in ("trace", "load") else 100_000)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_thousand_epochs(workers):
    for dataset in (ts.TensorDataset(torch.ones(2000, 64)), range(50)):
        loader = ts.make_data_loader(dataset, 16, workers=workers)
        assert_level(lambda: sum(1 for _ in loader), 1000)  # noqa: B023


def test_recording(tmp_path):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    with ts.ddp.Recorder(model, tmp_path):
        assert_level(lambda: model(torch.ones(1)).sum().backward(), 5000)


def test_limits_are_refused_at_once_under_a_memory_cap():
    state, plan, nested = ts.TracingState(), ts.ExecutionPlan(ts.Graph.parse(RELU)), []
    for _ in range(100_000):
        nested = [nested]
    with open("/proc/self/statm") as file:
        cap = int(file.read().split()[0]) * resource.getpagesize() + 2**28
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for attempt in [
        lambda: plan(nested),
        lambda: ts.trace(torch.relu, (nested,)),
        lambda: ts.Graph.parse("graph(%x : " + "(" * 10**6),
        lambda: ts.TracingState.array(100_001),
        lambda: state.create_node("aten::relu", 65_536),
        lambda: ts.DataLoaderOptions(workers=1025),
        lambda: ts.DataLoaderOptions(max_jobs=65_537),
        lambda: ts.DistributedRandomSampler(2**31 + 1),
    ]:
        with pytest.raises(ValueError, match="at most|nested"):
            attempt()
    with pytest.raises(MemoryError):
        ts.DistributedRandomSampler(2**31)
    with pytest.raises((ts.TorchError, MemoryError)):
        ts.make_data_loader(range(4), 1, workers=1024, collate_fn=list)
    assert len(ts.DDPLoggingData.array(10_000)) == 10_000
