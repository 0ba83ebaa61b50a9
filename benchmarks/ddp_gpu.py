"""What recording adds to a training step on a GPU, with DDP on one NCCL rank."""

import contextlib
import functools
import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.timing import duration, interleaved, print_table
from torchshim import ddp

STEPS = 100


def encoder(layers):
    return nn.TransformerEncoder(
        nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True), layers
    )


# The device limits the first of these, and the host the others.
JOBS = {
    "12 transformer layers, 32 x 512 tokens": lambda: (encoder(12), torch.randn(32, 512, 768)),
    "12 transformer layers, 2 x 64 tokens": lambda: (encoder(12), torch.randn(2, 64, 768)),
    "1 transformer layer, 2 x 64 tokens": lambda: (encoder(1), torch.randn(2, 64, 768)),
}


def train(model, optimizer, x, recorder):
    with recorder():
        for _ in range(STEPS):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()


def main():
    if not torch.cuda.is_available():
        return print("Not measured: there is no GPU.\n")
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    rows = []
    for name, make in JOBS.items():
        net, x = (each.cuda() for each in make())
        model = nn.parallel.DistributedDataParallel(net)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        run = functools.partial(train, model, optimizer, x)
        with tempfile.TemporaryDirectory() as folder:
            recorder = functools.partial(ddp.Recorder, model, folder)
            contenders = {"plain": contextlib.nullcontext, "recorded": recorder}
            seconds = interleaved({k: functools.partial(run, v) for k, v in contenders.items()}, 3)
        plain, added = seconds["plain"] / STEPS, (seconds["recorded"] - seconds["plain"]) / STEPS
        rows.append([name, duration(plain), f"{added * 1e6:.0f} µs", f"{added / plain:.1%}"])
    dist.destroy_process_group()
    print_table(["Job", "Step without a recorder", "Added", "Share"], rows)
