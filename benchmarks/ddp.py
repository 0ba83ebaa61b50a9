"""What recording adds to a 20 ms step on one gloo rank, in time and in bytes."""

import contextlib
import operator
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import torchshim
from benchmarks.timing import duration, print_table

STEP_SECONDS = 0.020
STEPS = 12
ROUNDS = 100


def spin():
    deadline = time.perf_counter() + STEP_SECONDS
    while time.perf_counter() < deadline:
        pass


def sleep():
    """Leaves the caches cold, as a real model's step does."""
    time.sleep(STEP_SECONDS)


def single_rank_model():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
    return torch.nn.parallel.DistributedDataParallel(layers)


def train(model, steps, pause, recorder=None):
    """The time of each step, with its pause counted as exactly 20 ms."""
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    loader = torch.utils.data.DataLoader(torch.ones(steps, 8))
    times = []
    with recorder or contextlib.nullcontext():
        resumed = time.perf_counter()
        for batch in loader:
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.perf_counter() - resumed + STEP_SECONDS)
            pause()
            resumed = time.perf_counter()
    return times[1:]


def main():
    model, rows = single_rank_model(), []
    with tempfile.TemporaryDirectory() as scratch:
        for pause, every in ((spin, 1), (sleep, 1), (sleep, 10)):
            plain, recorded = [], []
            for _ in range(ROUNDS):
                recorder = torchshim.ddp.Recorder(model, scratch, every)
                plain.append(statistics.median(train(model, STEPS, pause)))
                recorded.append(statistics.median(train(model, STEPS, pause, recorder)))
            step = statistics.median(plain)
            added = statistics.median(map(operator.sub, recorded, plain))
            figures = duration(step), duration(added), f"{added / step:.2%}"
            rows.append([pause.__name__, str(every), *figures])
        print_table(["The 20 ms", "`every`", "Step without a recorder", "Added", "Share"], rows)

        rows = []
        for every in (1, 10):
            train(model, 300, sleep, torchshim.ddp.Recorder(model, f"{scratch}/{every}", every))
            size = Path(scratch, str(every), "rank0.jsonl").stat().st_size
            rows.append([str(every), f"{size / 300:.0f}"])
        print_table(["`every`", "Bytes a step"], rows)
    dist.destroy_process_group()
