"""What recording adds to a training step on a GPU, with DDP on one NCCL rank."""

import functools
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.timing import duration, print_table
from torchshim import ddp

STEPS, WARM_UP, TURNS = 25, 9, 7


def encoder(layers):
    layer = nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
    return nn.TransformerEncoder(layer, layers)


# The device limits the first of these, and the host the others.
JOBS = {
    "12 layers, 32 x 512 tokens": lambda: (encoder(12), torch.randn(32, 512, 768)),
    "12 layers, 2 x 64 tokens": lambda: (encoder(12), torch.randn(2, 64, 768)),
    "1 layer, 2 x 64 tokens": lambda: (encoder(1), torch.randn(2, 64, 768)),
}


def seconds_a_step(model, optimizer, x, steps):
    started = time.perf_counter()
    for _ in range(steps):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / steps


def measure(make):
    """The median step without a recorder, and the median of what one adds."""
    net, x = (each.cuda() for each in make())
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    run, plain, added = functools.partial(seconds_a_step, model, optimizer, x), [], []
    run(STEPS)
    for _ in range(TURNS):
        plain.append(run(STEPS))
        with tempfile.TemporaryDirectory() as folder, ddp.Recorder(model, folder):
            run(WARM_UP)
            added.append(run(STEPS) - plain[-1])
    return statistics.median(plain), statistics.median(added)


def main():
    if not torch.cuda.is_available():
        return print("Not measured: there is no GPU.\n")
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    rows = []
    for name, make in JOBS.items():
        plain, added = measure(make)
        rows.append([name, duration(plain), f"{added * 1e6:.0f} µs", f"{added / plain:.1%}"])
    dist.destroy_process_group()
    print_table(["Transformer", "Step without a recorder", "Added", "Share"], rows)
