"""Memory stays level, and input past a limit is refused before it takes any."""

import ctypes
import gc
import io
import resource
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import resident_mib

import torchshim as ts

pytestmark = [pytest.mark.isolated, pytest.mark.memory]

RELU = "graph(%x : Tensor):\n  %y : Tensor = aten::relu(%x)\n  return (%y)"


class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def allocated():
    """Bytes that malloc has handed out, and blocks that Python has."""
    gc.collect()
    sys._clear_type_cache()  # it keeps up to 4,096 names that were looked up
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    *_, mapped, _, _, in_arenas, _, _ = mallinfo().counts
    return np.array([mapped + in_arenas, sys.getallocatedblocks()])


def assert_level(cycle, count):
    for _ in range(count // 10):
        cycle()
    handles, memory = ts.live_handles(), resident_mib()
    for _ in range(count):
        cycle()
    assert ts.live_handles() == handles and resident_mib() < memory + 4


def assert_nothing_is_kept(cycle, count):
    """A leak takes a block of Python's or 32 bytes of malloc's in each cycle. Caches fill up."""
    assert_level(cycle, count // 4)
    for _ in range(4):
        before = allocated()
        assert_level(cycle, count)
        size, blocks = (allocated() - before) / count
        if size < 16 and blocks < 0.5:
            return
    raise AssertionError(f"each cycle keeps {size} bytes and {blocks} blocks")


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
    assert_nothing_is_kept(cycles()[name], 1000 if name in ("trace", "load") else 4000)


def test_the_smallest_leaks_are_caught():
    kept, malloc = [None] * 10_000, ctypes.CDLL(None).malloc
    places = iter(range(len(kept)))
    for leak in (lambda: malloc(1), lambda: kept.__setitem__(next(places), object())):
        with pytest.raises(AssertionError, match="each cycle keeps"):
            assert_nothing_is_kept(leak, 1000)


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
