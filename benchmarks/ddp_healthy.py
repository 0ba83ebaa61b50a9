"""False alarms: twenty healthy runs of each kind of job, on real gloo ranks."""

import contextlib
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

from benchmarks.ddp_gains import launch
from benchmarks.timing import print_table
from torchshim import ddp

RUNS = 20
KINDS = {
    "ddp": "DDP",
    "replicate": "`replicate`",
    "fsdp": "FSDP2",
    "tensor": "Tensor parallelism",
    "by_hand": "All-reduces by hand",
    "alone": "One process",
}


class Net(nn.Module):
    """With more ranks than cores, a pause stands in for most of the computation."""

    def __init__(self, width, pause):
        super().__init__()
        self.up, self.down, self.pause = (
            nn.Linear(width, 2 * width),
            nn.Linear(2 * width, 12),
            pause,
        )

    def forward(self, x):
        time.sleep(self.pause)
        for _ in range(0 if self.pause else 3):
            x = x @ torch.eye(x.shape[1])
        return self.down(self.up(x).relu())


def shared(kind, net):
    if kind in ("by_hand", "alone"):
        return net
    if kind in ("ddp", "replicate"):
        return replicate(net) if kind == "replicate" else nn.parallel.DistributedDataParallel(net)
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    if kind == "fsdp":
        return fully_shard(net, mesh=mesh)
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    return parallel.parallelize_module(net, mesh, plan)


def train(kind):
    """Three epochs, with a loader, clipping, a reduced loss, and an evaluation after each."""
    is_crowded = dist.is_initialized() and dist.get_world_size() > 2
    width, batch = (48, 16) if is_crowded else (384, 256)
    model = shared(kind, Net(width, 0.025 * is_crowded))
    optimizer = torch.optim.AdamW(model.parameters())
    rows = torch.utils.data.TensorDataset(
        torch.randn(20, batch, width), torch.ones(20, batch).long()
    )
    for _ in range(3):
        for x, y in torch.utils.data.DataLoader(rows, None):
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            for parameter in model.parameters() if kind == "by_hand" else ():
                dist.all_reduce(parameter.grad)
            if kind != "tensor":
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            with contextlib.suppress(ValueError):  # one process has no group
                dist.all_reduce(loss.detach())
        with torch.no_grad():
            for x, _ in list(rows)[:5]:
                model(x).sum().item()


def run_rank(rank, ranks, kind, store):
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    train(kind)
    if ranks > 1:
        dist.barrier()
        time.sleep(0.3)  # torch aborts if gloo's threads are still freeing tensors at the exit


def main():
    rows = []
    for kind, name in KINDS.items():
        with tempfile.TemporaryDirectory() as folder:
            launch(0, folder, "-m", "benchmarks.ddp_healthy", kind, str(RUNS))
            records = ddp.read(folder)
        runs = [summary for summary in ddp.summarize(records) if summary.step_ms]
        warnings = [finding for finding in ddp.diagnose(records) if finding.severity != "info"]
        for finding in warnings:
            print(f"{name}: {finding}", file=sys.stderr)
        rows.append([name, str(len(runs)), str(len(warnings))])
    print_table(["Job", "Runs", "Warnings and errors"], rows)


if __name__ == "__main__":
    # Each run's ranks are forked from here, which spares them the imports.
    torch.optim.SGD(nn.Linear(1, 1).parameters())
    for run in range(int(sys.argv[2])):
        count = 1 if sys.argv[1] == "alone" else (2, 2, 3, 4)[run % 4]
        with tempfile.TemporaryDirectory() as scratch:
            arguments = count, sys.argv[1], f"{scratch}/store"
            torch.multiprocessing.start_processes(run_rank, arguments, count, start_method="fork")
