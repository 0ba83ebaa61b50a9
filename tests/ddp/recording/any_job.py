"""A training script for each way of sharing a model: any_job.py KIND FAULT...

Each fault gets a model of its own, named after it. A fault of one rank is the last rank's, and a
comment marks the line that a report should name. A step takes about 25 ms. The faults after
the word `--fake-clock` run on a `FakeClock`, and the variable STEPS shortens most of them.
"""

import gc
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

LATE = 0.03


def is_faulty():
    return not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1


class Net(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.kept = fault, []
        self.up, self.down = nn.Linear(12, 24), nn.Linear(24, 12)

    def forward(self, x):
        seconds = len(x) / 400
        if self.fault.startswith("leak") and is_faulty():
            done_at = time.monotonic() + seconds
            self.kept.append(torch.ones(2**19))  # fresh memory can be slow, which the sleep hides
            seconds = max(0, done_at - time.monotonic())
        time.sleep(seconds)  # healthy, uneven
        if self.fault == "slow_layer" and is_faulty():
            time.sleep(LATE)  # slow_layer
        return self.down(self.up(x).relu())


def shared(kind, net):
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(net)
    if kind == "replicate":
        from torch.distributed._composable import replicate

        return replicate(net)
    if kind == "fsdp":
        from torch.distributed.fsdp import fully_shard

        return fully_shard(net, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    if kind == "tensor":
        from torch.distributed.tensor import parallel

        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        return parallel.parallelize_module(net, mesh, plan)
    return net


def get_batch(fault):
    if fault == "slow_batch":
        time.sleep(2 * LATE)  # slow_batch
    return torch.randn(24 if fault == "uneven" and is_faulty() else 8, 12)


def log_metrics(loss):
    time.sleep(LATE)  # logging


def save():
    time.sleep(10 * LATE)  # save


def train(kind, fault):
    model = shared(kind, type(fault, (Net,), {})(fault))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    logs = fault.startswith("logging") and (fault == "logging_on_all" or is_faulty())
    _collected = [[number] for number in range(400_000 * (fault == "collector"))]
    x = get_batch(fault)
    steps = int(os.environ.get("STEPS", 40 if fault == "save" else 26))
    for step in range(40 if fault.startswith(("leak", "collector")) else steps):
        loss = model(x).sum()
        if logs and fault != "logging_after_backward":
            log_metrics(loss.item())
        x = get_batch(fault)
        loss.backward()
        if logs and fault == "logging_after_backward":
            log_metrics(loss.item())
        for parameter in model.parameters() if kind == "by_hand" else ():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
        if fault == "save" and step % 8 == 4 and is_faulty():
            save()
        if fault == "collector" and step in (12, 17, 29, 33) and is_faulty():
            gc.collect()  # collector
        if fault.startswith("leak_and_") and is_faulty():
            time.sleep(int(fault.removeprefix("leak_and_")) / 1000)
        if fault == "late" and is_faulty():
            time.sleep(0.2)
        if fault == "hang" and step == 5 and is_faulty():
            time.sleep(1000)  # hang


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    for name in sys.argv[2:]:
        if name == "--fake-clock":
            from fake_clock import FakeClock

            FakeClock()
        else:
            train(sys.argv[1], name)
    if dist.is_initialized():
        dist.barrier()
        os._exit(0)  # torch aborts if gloo's threads are still freeing tensors in Python's shutdown
